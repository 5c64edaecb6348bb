"""Harmful changes of a value, one for each way in which Python can read it."""

from changes.kind import EAGER, Kind

VALUES = [
    Kind(
        "global",
        """
        WEIGHT = $v
        def term(x): return x * WEIGHT
        """,
        change="subject.WEIGHT = $v",
        names="WEIGHT",
    ),
    Kind(
        "global_set_by_the_trainer",
        """
        WEIGHT = 1.0
        def term(x): return x * WEIGHT
        """,
        setup="subject.WEIGHT = $v",
        names="WEIGHT",
    ),
    Kind(
        "global_of_another_module",
        """
        import flags
        def term(x): return x * flags.weight
        """,
        files={"flags.py": "weight = $v"},
        change="subject.flags.weight = $v",
        names="weight",
    ),
    Kind(
        "import_inside_the_function",
        """
        def term(x):
            from flags import weight
            return x * weight
        """,
        files={"flags.py": "weight = $v"},
        change="import flags; flags.weight = $v",
        names="weight",
    ),
    Kind(
        "global_that_shadows_a_builtin",
        """
        def term(x): return x * max(2.0, 3.0)
        $v
        """,
        a="",
        b="max = min",
        change="subject.max = min",
        names="max",
    ),
    Kind(
        "closure_cell",
        """
        def make(weight):
            def term(x): return x * weight
            return term
        term = make($v)
        """,
        change="subject.term.__closure__[0].cell_contents = $v",
        names="weight",
    ),
    Kind(
        "default",
        "def term(x, weight=$v): return x * weight",
        change="subject.term.__defaults__ = ($v,)",
        names="term",
    ),
    Kind(
        "keyword_default",
        "def term(x, *, weight=$v): return x * weight",
        change="subject.term.__kwdefaults__['weight'] = $v",
        names="term",
    ),
    Kind(
        "function_attribute",
        """
        def term(x): return x * term.weight
        term.weight = $v
        """,
        change="subject.term.weight = $v",
        names="weight",
    ),
    Kind(
        "partial",
        """
        import functools
        def scale(x, weight): return x * weight
        term = functools.partial(scale, weight=$v)
        """,
        change="subject.term.keywords['weight'] = $v",
        names="term|weight",
    ),
    Kind(
        "computed_global",
        """
        LOSS_WEIGHT, part = $v, "LOSS"
        def term(x): return x * globals()[part + "_WEIGHT"]
        """,
        change="subject.LOSS_WEIGHT = $v",
        names="LOSS_WEIGHT",
    ),
    Kind(
        "eval",
        """
        WEIGHT = $v
        def term(x): return x * eval("WEIGHT + 1")
        """,
        change="subject.WEIGHT = $v",
        names="WEIGHT",
    ),
]

ATTRIBUTES = [
    Kind(
        "instance_attribute",
        """
        class Settings: pass
        settings = Settings()
        settings.weight = $v
        def term(x): return x * settings.weight
        """,
        change="subject.settings.weight = $v",
        names="weight",
    ),
    Kind(
        "inherited_class_attribute",
        """
        class Base: weight = $v
        class Settings(Base): pass
        settings = Settings()
        def term(x): return x * settings.weight
        """,
        change="subject.Base.weight = $v",
        names="weight",
    ),
    Kind(
        "attribute_that_was_absent",
        """
        class Settings: pass
        settings = Settings()
        $v
        def term(x): return x * getattr(settings, "weight", 2.0)
        """,
        a="",
        b="settings.weight = 3.0",
        change="subject.settings.weight = 3.0",
        names="weight",
    ),
    Kind(
        "slot",
        """
        class Settings: __slots__ = ("weight",)
        settings = Settings()
        settings.weight = $v
        def term(x): return x * settings.weight
        """,
        change="subject.settings.weight = $v",
        names="weight",
    ),
    Kind(
        "property",
        """
        class Settings:
            def __init__(self): self._half = $v
            @property
            def weight(self): return 2 * self._half
        settings = Settings()
        def term(x): return x * settings.weight
        """,
        change="subject.settings._half = $v",
        names="_half",
    ),
    Kind(
        "metaclass_attribute",
        """
        class Meta(type): weight = $v
        class Settings(metaclass=Meta): pass
        settings = Settings()
        def term(x): return x * type(settings).weight
        """,
        change="subject.Meta.weight = $v",
        names="weight",
    ),
    Kind(
        "constructor_reached_through_an_object",
        """
        WEIGHT = 1.0
        class Settings:
            def __init__(self): self.weight = WEIGHT
        settings = Settings()
        WEIGHT = $v
        def term(x): return x * type(settings)().weight
        """,
        change="subject.WEIGHT = $v",
        names="WEIGHT",
    ),
    Kind(
        "fallback_for_attributes",
        """
        class Settings:
            def __init__(self, **values): self.values = values
            def __getattr__(self, name): return self.values[name]
        settings = Settings(weight=$v)
        def term(x): return x * settings.weight
        """,
        change="subject.settings.values['weight'] = $v",
        names="weight|values",
    ),
    Kind(
        "computed_attribute",
        """
        import argparse
        flags, part = argparse.Namespace(loss_weight=$v), "loss"
        def term(x): return x * getattr(flags, f"{part}_weight")
        """,
        change="subject.flags.loss_weight = $v",
        names="loss_weight",
    ),
    Kind(
        "attribute_read_by_c_code",
        """
        import operator
        class Settings: pass
        settings, read = Settings(), operator.attrgetter("weight")
        settings.weight = $v
        def term(x): return x * read(settings)
        """,
        change="subject.settings.weight = $v",
        names="weight|settings",
    ),
    Kind(
        "all_of_a_dataclass",
        """
        import dataclasses
        @dataclasses.dataclass
        class Settings:
            weight: float
        settings = Settings($v)
        def term(x): return x * sum(vars(settings).values())
        """,
        change="subject.settings.weight = $v",
        names="weight|settings",
    ),
    Kind(
        "class_of_an_object",
        """
        class Soft: pass
        class Hard: pass
        rule = $v()
        def term(x): return x.tanh() if isinstance(rule, Soft) else x.relu()
        """,
        a="Soft",
        b="Hard",
        change="subject.rule.__class__ = subject.$v",
        names="rule",
    ),
    Kind(
        "enum_member",
        """
        import enum
        Rule = enum.Enum("Rule", "SOFT HARD")
        rule = Rule.$v
        def term(x): return x.tanh() if rule is Rule.SOFT else x.relu()
        """,
        a="SOFT",
        b="HARD",
        change="subject.rule = subject.Rule.$v",
        names="rule",
    ),
    Kind(
        "attribute_of_a_layer",
        """
        class Scale(torch.nn.Module):
            def forward(self, x): return x * self.weight
        def term(x): return x
        """,
        setup="model.append(subject.Scale())[3].weight = $v",
        change="model[3].weight = $v",
        names=r"model\.3",
    ),
]

CONTAINERS = [
    Kind(
        "dict_entry",
        """
        settings = {"loss": {"weight": $v}}
        def term(x): return x * settings["loss"]["weight"]
        """,
        change="subject.settings['loss']['weight'] = $v",
        names="settings",
    ),
    Kind(
        "dict_entry_that_was_absent",
        """
        settings = {$v}
        def term(x): return x * settings.get("weight", 2.0)
        """,
        a="",
        b="'weight': 3.0",
        change="subject.settings.update({$v})",
        names="settings",
    ),
    Kind(
        "order_of_a_dict",
        """
        stages = dict.fromkeys($v)
        def term(x):
            for name in stages:
                x = getattr(x, name)()
            return x
        """,
        a="['sin', 'exp']",
        b="['exp', 'sin']",
        change="subject.stages['sin'] = subject.stages.pop('sin')",
        names="stages",
    ),
    Kind(
        "keywords_from_a_dict",
        """
        limits = {"max": $v}
        def term(x): return torch.clamp(x, **limits)
        """,
        change="subject.limits['max'] = $v",
        names="limits",
    ),
    Kind(
        "view_of_a_dict",
        """
        weights = {"loss": $v}
        shown = weights.values()
        def term(x): return x * sum(shown)
        """,
        change="subject.weights['loss'] = $v",
        names="shown|weights",
    ),
    Kind(
        "list_entry",
        """
        weights = [1.0, $v]
        def term(x): return x * weights[-1]
        """,
        change="subject.weights[1] = $v",
        names="weights",
    ),
    Kind(
        "member_of_a_set",
        """
        features = {"bias", "norm", $v}
        def term(x): return x.tanh() if "soft" in features else x
        """,
        a="",
        b="'soft'",
        change="subject.features.add($v)",
        names="features",
    ),
    Kind(
        "deque",
        """
        import collections
        recent = collections.deque([$v], maxlen=1)
        def term(x): return x * recent[0]
        """,
        change="subject.recent.append($v)",
        names="recent",
    ),
    Kind(
        "numpy_array",
        """
        import numpy
        weights = numpy.array([1.0, $v])
        def term(x): return x * float(weights[1])
        """,
        change="subject.weights[1] = $v",
        names="weights",
    ),
    Kind(
        "registry",
        """
        def soft(x): return x.tanh()
        def hard(x): return x.relu()
        REGISTRY = {"activation": $v}
        def term(x): return REGISTRY["activation"](x)
        """,
        a="soft",
        b="hard",
        change="subject.REGISTRY['activation'] = subject.$v",
        names="REGISTRY",
    ),
    Kind(
        "single_dispatch",
        """
        import functools
        @functools.singledispatch
        def weight_of(value): return 2.0
        $v
        def term(x): return x * weight_of(1)
        """,
        a="",
        b="weight_of.register(int, lambda value: 3.0)",
        change="subject.$v",
        names="weight_of|registry|dispatch",
        may_refuse="dispatch",
    ),
]

SURROUNDINGS = [
    Kind(
        "environment_variable",
        """
        import os
        def term(x): return x * float(os.environ["LOSS_WEIGHT"])
        """,
        setup="import os; os.environ['LOSS_WEIGHT'] = '$v'",
        change="os.environ['LOSS_WEIGHT'] = '$v'",
        names="LOSS_WEIGHT",
    ),
    Kind(
        "environment_variable_that_was_unset",
        """
        import os
        def term(x): return x.tanh() if os.getenv("SOFT_LOSS") else x
        """,
        setup="import os; $v",
        a="",
        b="os.environ['SOFT_LOSS'] = '1'",
        change="$v",
        names="SOFT_LOSS",
    ),
    Kind(
        "file",
        """
        import pathlib
        def term(x): return x * float(pathlib.Path(__file__).with_name("weight.txt").read_text())
        """,
        files={"weight.txt": "$v"},
        change="subject.pathlib.Path(subject.__file__).with_name('weight.txt').write_text('$v')",
        names=r"weight\.txt",
    ),
    Kind(
        "file_that_was_absent",
        """
        import os
        def term(x): return x.tanh() if os.path.exists("soft.flag") else x
        """,
        setup="import pathlib; pathlib.Path('soft.flag').$v",
        a="unlink(missing_ok=True)",
        b="touch()",
        change="pathlib.Path('soft.flag').$v",
        names=r"soft\.flag",
    ),
    Kind(
        "command_line",
        """
        import sys
        def term(x): return x * float(sys.argv[-1])
        """,
        setup="import sys; sys.argv.append('$v')",
        change="sys.argv[-1] = '$v'",
        names="argv",
    ),
    Kind(
        "config_parser",
        """
        import configparser
        settings = configparser.ConfigParser()
        settings.read_dict({"loss": {"weight": "$v"}})
        def term(x): return x * settings.getfloat("loss", "weight")
        """,
        change="subject.settings['loss']['weight'] = '$v'",
        names="settings",
    ),
    Kind(
        "regular_expression",
        """
        import re
        pattern = re.compile("$v")
        def term(x): return x.tanh() if pattern.match("head") else x
        """,
        a="h.*",
        b="t.*",
        change="subject.pattern = subject.re.compile('$v')",
        names="pattern",
    ),
    Kind(
        "context_variable",
        """
        import contextvars
        weight = contextvars.ContextVar("weight")
        weight.set($v)
        def term(x): return x * weight.get()
        """,
        change="subject.weight.set($v)",
        names="weight",
    ),
    Kind(
        "thread_local",
        """
        import threading
        local = threading.local()
        local.weight = $v
        def term(x): return x * local.weight
        """,
        change="subject.local.weight = $v",
        names="local",
    ),
    Kind(
        "cached_result",
        """
        import functools
        WEIGHT = $v
        @functools.lru_cache
        def weight(): return WEIGHT
        def term(x): return x * weight()
        """,
        change="subject.WEIGHT = $v; subject.weight.cache_clear()",
        names="(?i)weight",
    ),
    Kind(
        "result_cached_before_the_step",
        """
        import functools
        WEIGHT = $v
        @functools.lru_cache
        def weight(): return WEIGHT
        weight()
        def term(x): return x * weight()
        """,
        names="(?i)weight",
    ),
    Kind(
        "cached_settings_that_are_changed",
        """
        import functools, types
        @functools.cache
        def settings(): return types.SimpleNamespace(weight=1.0)
        def term(x): return x * settings().weight
        """,
        setup="subject.settings().weight = $v",
        change="subject.settings().weight = $v",
        names="settings|weight",
        # Dynamo calls the function behind a cache, so compiled code never sees the change.
        ways=EAGER,
    ),
    Kind(
        "read_on_a_new_thread",
        """
        import threading
        WEIGHT = $v
        def read(into): into.append(WEIGHT)
        def term(x):
            found = []
            thread = threading.Thread(target=read, args=(found,))
            thread.start()
            thread.join()
            return x * found[0]
        """,
        change="subject.WEIGHT = $v",
        names="WEIGHT",
    ),
    Kind(
        "read_on_a_thread_of_a_pool",
        """
        import concurrent.futures
        WEIGHT, pool = $v, concurrent.futures.ThreadPoolExecutor(1)
        pool.submit(int).result()
        def read(): return WEIGHT
        def term(x): return x * pool.submit(read).result()
        """,
        change="subject.WEIGHT = $v",
        names="WEIGHT",
        may_refuse="pool",
    ),
]

KINDS = VALUES + ATTRIBUTES + CONTAINERS + SURROUNDINGS
