"""Harmful changes of a value that C or an import reads, with no instruction that names it."""

from changes.kind import EAGER, OWN, Kind

_DOT_DICT = """
class Settings(dict):
    __getattr__ = dict.get
    __setattr__ = dict.__setitem__
"""
# Each variant has a folder of packages of its own, with one module, and one part of a package.
_MAY_BE_INSTALLED = """
import pathlib, sys
pathlib.Path("with_$v/parts").mkdir(parents=True, exist_ok=True)
pathlib.Path("with_$v/parts/$v.py").touch()
pathlib.Path("with_$v/$v.py").write_text("def act(x): return x.sin()")
sys.path.append("with_$v")
"""


def _optional_package(name, code):
    return Kind(name, code, _MAY_BE_INSTALLED, "other", "fast", names="fast", ways=OWN)


KINDS = [
    Kind(
        "item_as_an_attribute",
        _DOT_DICT
        + "settings = Settings(scale=1.0, weight=$v)\n"
        + "def term(x): return x * settings['scale'] * settings.weight",
        change="subject.settings.weight = $v",
        names="weight|settings",
    ),
    Kind(
        "attribute_as_an_item",
        """
        class Settings:
            __getitem__ = object.__getattribute__
        settings = Settings()
        settings.weight = $v
        def term(x): return x * settings["weight"]
        """,
        names="weight",
        ways=OWN,
    ),
    Kind(
        "class_pattern",
        """
        import dataclasses
        Scaled = dataclasses.make_dataclass("Scaled", ["shift", "weight"])
        rule = Scaled(1.0, $v)
        def term(x):
            match rule:
                case Scaled(shift, weight=weight): return x * weight + shift
        """,
        change="subject.rule.weight = $v",
        names="weight",
        ways=EAGER,
    ),
    Kind(
        "getter_as_a_sorting_key",
        """
        import operator
        class Stage:
            def __init__(self, run, order): self.run, self.order = run, order
        stages = [Stage(torch.sin, $v), Stage(torch.exp, 2.5)]
        by_order = operator.attrgetter("order")
        def term(x): return min(stages, key=by_order).run(x)
        """,
        change="subject.stages[0].order = $v",
        names="order",
        ways=OWN,
    ),
    Kind(
        "getter_as_a_property",
        """
        import operator
        class Settings:
            weight = property(operator.attrgetter("_weight"))
        settings = Settings()
        settings._weight = $v
        def term(x): return x * settings.weight
        """,
        names="_weight",
        ways=OWN,
    ),
    *(
        Kind(
            f"{name}_of_eval",
            f"""
            import argparse
            flags = argparse.Namespace(alpha=$v)
            def term(x): return x * eval("alpha * 2", {arguments})
            """,
            change="subject.flags.alpha = $v",
            names="alpha",
            ways=OWN,
        )
        for name, arguments in [("locals", "{}, vars(flags)"), ("globals", "dict(vars(flags))")]
    ),
    Kind(
        "attribute_that_a_module_computes",
        "import flags\ndef term(x): return x * flags.weight",
        files={
            "flags.py": """
            values = {"weight": $v}
            def __getattr__(name):
                if name not in values: raise AttributeError(name)
                return values[name]
            """
        },
        change="subject.flags.values['weight'] = $v",
        names="weight",
        ways=OWN,
    ),
    Kind(
        "attribute_that_a_helper_computes_for_a_module",
        "import flags\ndef term(x): return x * flags.weight",
        files={
            "helper.py": """
            def getter_for(values):
                def __getattr__(name):
                    if name not in values: raise AttributeError(name)
                    return values[name]
                return __getattr__
            """,
            "flags.py": """
            import helper
            values = {"weight": $v}
            __getattr__ = helper.getter_for(values)
            """,
        },
        change="subject.flags.values['weight'] = $v",
        names="weight",
        ways=OWN,
    ),
    Kind(
        "settings_in_pytorchs_style",
        "import flags\nflags.weight = $v\ndef term(x): return x * flags.weight",
        files={
            "flags.py": """
            import sys
            from torch.utils._config_module import install_config_module
            weight = 1.0
            install_config_module(sys.modules[__name__])
            """
        },
        change="subject.flags.weight = $v",
        names="weight",
        ways=OWN,
    ),
    Kind(
        "limits_of_a_type",
        "limits = torch.finfo(torch.$v)\ndef term(x): return x * (100 * limits.eps)",
        a="float16",
        b="bfloat16",
        names="limits",
        ways=OWN,
    ),
    Kind(
        "dict_keyed_by_id",
        "scales = {}\ndef term(x): return x * scales.get(id(layer), 1.0)",
        setup="subject.layer = model[0]\nsubject.scales[id(model[$v])] = 2.0",
        a="0",
        b="2",
        names="scales",
        ways=OWN,
    ),
    Kind(
        "class_from_the_same_factory",
        """
        def make(weight):
            class Scale:
                factor = weight
            return Scale
        Two, Three = make(2.0), make(3.0)
        scales = [Two(), Three(), $v()]
        def term(x): return x * scales[0].factor * scales[1].factor * scales[2].factor
        """,
        a="Two",
        b="Three",
        names="scales",
        ways=OWN,
    ),
    Kind(
        "name_of_a_function",
        """
        def act(x): return x
        act.__name__ = "$v"
        def term(x): return act(x) * {"soft": 2.0, "hard": 3.0}[act.__name__]
        """,
        a="soft",
        b="hard",
        names="act",
        ways=OWN,
    ),
    Kind(
        "registered_subclass",
        """
        import abc
        class Soft(abc.ABC): pass
        Soft.register($v)
        def term(x): return x.exp() if isinstance(1, Soft) else x
        """,
        a="str",
        b="int",
        change="subject.Soft.register($v)",
        names="Soft",
        ways=OWN,
    ),
    Kind(
        "overload_of_an_operator",
        """
        chosen = torch.ops.aten.max.$v
        def term(x): return x.exp() if chosen is torch.ops.aten.max.other else x
        """,
        a="default",
        b="other",
        names="chosen",
        ways=OWN,
    ),
    Kind(
        "two_lambdas_swapped",
        "def term(x):\n    used, unused = $v\n    return used(x)",
        a="lambda y: y.sin(), lambda y: y.cos()",
        b="lambda y: y.cos(), lambda y: y.sin()",
        names="term",
        ways=OWN,
    ),
    _optional_package(
        "optional_import",
        """
        def term(x):
            try:
                from fast import act
            except ImportError:
                act = torch.tanh
            return act(x)
        """,
    ),
    _optional_package(
        "optional_import_by_name",
        """
        import importlib
        def term(x):
            try:
                return importlib.import_module("fast").act(x)
            except ImportError:
                return x
        """,
    ),
    _optional_package(
        "search_for_a_package",
        """
        import importlib.util
        def term(x): return x * 3 if importlib.util.find_spec("fast") else x
        """,
    ),
    _optional_package(
        "optional_part_of_a_package",
        """
        def term(x):
            try:
                from parts import fast
            except ImportError:
                return x
            return x * 3
        """,
    ),
    Kind(
        "version_of_a_package",
        """
        import importlib.metadata
        def term(x): return x * float(importlib.metadata.version("fast"))
        """,
        setup="import pathlib\npathlib.Path('fast-1.dist-info').mkdir(exist_ok=True)\n"
        "pathlib.Path('fast-1.dist-info/METADATA').write_text('Name: fast\\nVersion: $v')",
        names="fast",
        ways=OWN,
    ),
    Kind(
        "layer_of_a_compiled_sequential_that_ran_before",
        """
        WEIGHT = $v
        class Scale(torch.nn.Module):
            def forward(self, x): return x * WEIGHT
        """,
        setup="""
        forward = torch.compile(model.append(subject.Scale()), backend="eager")
        forward(batches[0])
        """,
        change="subject.WEIGHT = $v",
        names="WEIGHT",
        ways=OWN,
    ),
]
