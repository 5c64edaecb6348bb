"""Readings and their watches, in one process, with CPU tensors standing in for the GPU's.

keys_test.py holds the key against whole jobs. This covers the many ways in which Python can hold a
value, and that a change of each is noticed at the next call.
"""

import collections
import importlib
import inspect
import os
import sys
import types

import pytest
import torch
from torch import nn

os.environ["MEGAAOT_ON_MISS"] = "error"
sys.path.insert(0, os.path.abspath("python"))
megaaot = importlib.import_module("megaaot")
_call, _state, _tensors = (
    importlib.import_module(f"megaaot.torch.{name}")
    for name in ("_calls.call", "_state.inventory", "_tensors")
)
conclude, observe, places, reading = (
    importlib.import_module(f"megaaot.torch._key.{name}")
    for name in ("tracing.conclude", "tracing.observe", "places", "reading")
)
_attributes, _dicts, _loops = (
    importlib.import_module(f"megaaot.torch._key.{name}")
    for name in ("attributes", "dicts", "loops")
)

TRAINER = """
import argparse, functools, torch
from torch import nn
import helpers

flags = argparse.Namespace(clip=1.0, log_directory="/somewhere")
settings = {"smoothing": 0.0}
GAIN = 2
mask = torch.ones(4)
precision = torch.autocast("cpu", torch.bfloat16)

class Net(nn.Module):
    floor = 0.0

    def __init__(self):
        super().__init__()
        self.first, self.drop, self.norm = nn.Linear(4, 4), nn.Dropout(0.1), nn.BatchNorm1d(4)
        self.sizes = [1, 2]

    def forward(self, x):
        return self.activate(self.norm(self.drop(self.first(x))))

    def activate(self, x, slope=0.1):
        return torch.where(x > self.floor, x, x * slope * GAIN * len(self.sizes))

def make(scale):
    def step():
        import late
        x = torch.ones(3, 4)
        optimizer.zero_grad()
        with precision:
            loss = helpers.reduce(model(x * mask)) * scale + settings["smoothing"] + late.BIAS
        loss.backward()
        clip(model.parameters(), flags.clip)
        getattr(model.first.weight, "clip", None), getattr(optimizer, "clip", None)
        optimizer.step()
    return step

clip = functools.partial(nn.utils.clip_grad_norm_, norm_type=2)
model = Net()
optimizer = torch.optim.AdamW(model.parameters())
config = {"seed": 1}
step = make(1.0)
"""


@pytest.fixture
def trainer(tmp_path, monkeypatch):
    (tmp_path / "trainer.py").write_text(TRAINER)
    (tmp_path / "helpers.py").write_text(
        "POWER = 2\ndef reduce(x):\n    return x.pow(POWER).sum()\ndef twice(x): return 2 * x\n"
        "def thrice(x): return 3 * x\n"
    )
    (tmp_path / "late.py").write_text("BIAS = 0\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(_tensors, "on_gpu", lambda tensor: True)
    yield importlib.import_module("trainer")
    for name in ("trainer", "helpers", "late"):
        sys.modules.pop(name, None)


def roots_of(trainer, more):
    state = {"model": trainer.model, "optimizer": trainer.optimizer, **more}
    inventory = _state.take_inventory(state)
    for member in (member for member in inventory.tensors if member.home):
        member.home[0][member.home[1]] = torch.zeros_like(member.tensor, device="cpu")
    return reading.Roots(state, trainer.step, trainer.config, (), _state.take_inventory(state))


def survey(trainer, **more):
    """The first watches a call, as a recording does. Later ones only follow its list."""
    roots = roots_of(trainer, more)
    if "_list" not in vars(trainer):
        observer = observe.Observer(roots, bool)
        observer.list_objects()
        with observer.tracing(sys._getframe()):
            trainer.step()
        writes = observer.take_writes()
        places.undo(writes)
        trainer.model.zero_grad()
        trainer._list = conclude.read_list(observer, writes).to_json()
    return reading.take(trainer._list, roots)


def test_an_enumeration_may_be_called(trainer):
    """As `inspect.signature` does, which activation checkpointing calls."""
    trainer.step = lambda: inspect.signature(trainer.make).parameters["scale"].kind
    assert survey(trainer).guard.holds()


def assert_noticed(trainer, start, change):
    exec(start, vars(trainer))
    before = survey(trainer)
    assert before.guard.holds()
    exec(change, vars(trainer))
    assert not before.guard.holds()
    assert survey(trainer).identity != before.identity


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ("flags.clip = 0.5", "trainer.flags.clip"),
        ("settings['smoothing'] = 0.1", "trainer.settings.smoothing"),
        ("GAIN = 2.0", "trainer.GAIN"),
        ("helpers.POWER = 3", "helpers.POWER"),
        ("import late; late.BIAS = 1", "late.BIAS"),
        ("helpers.reduce = lambda x: x.sum()", "helpers.reduce"),
        ("step.__closure__[0].cell_contents = 2.0", "trainer.make.step.scale"),
        ("Net.activate.__defaults__ = (0.2,)", "trainer.Net.activate.slope"),
        ("Net.floor = 1.0", "trainer.Net:class.floor"),
        ("clip = functools.partial(clip.func, norm_type=1)", "trainer.clip.keywords.norm_type"),
        ("precision.fast_dtype = torch.float16", "trainer.precision.fast_dtype"),
        ("mask = torch.ones(1)", "trainer.mask"),
        ("mask.resize_(1)", "trainer.mask"),
        ("mask.data = mask.view(torch.int32)", "trainer.mask"),
        ("config['seed'] = 2", "config.seed"),
        ("model.drop.p = 0.2", "model.drop.p"),
        ("model.sizes.append(3)", "model.sizes"),
        ("model.eval()", "model.drop.training"),
        ("model.norm.eval()", "model.norm.training"),
        ("model.first.bias.requires_grad_(False)", "model.first.bias"),
        ("model.first.weight.data = torch.ones(4, 4).t()", "model.first.weight"),
        ("model.first.weight.data = model.first.weight.data.t()", "model.first.weight"),
        (
            "model.norm.running_mean.data = model.norm.running_mean.view(2, 2)",
            "model.norm.running_mean",
        ),
        ("model.double()", "model.first.weight"),
        ("model.drop = nn.Identity()", "model.drop"),
        ("model.first.register_forward_hook(lambda *_: None)", "model.first._forward_hooks"),
        (
            "model.first.weight.register_hook(lambda grad: grad)",
            "model.first.weight._backward_hooks",
        ),
        ("model.first.weight.clip = 2", "model.first.weight.clip"),
        ("optimizer.clip = 2", "optimizer.clip"),
        ("optimizer.param_groups[0]['weight_decay'] = 0", "optimizer.0.weight_decay"),
        ("optimizer.param_groups[0]['betas'] = (0.9, 0.9)", "optimizer.0.betas"),
    ],
)
def test_a_change_to_what_the_step_reaches_is_noticed_and_named(trainer, change, field):
    before = survey(trainer)
    assert before.guard.holds()
    exec(change, vars(trainer))
    assert not before.guard.holds()
    if sys.version_info < (3, 11):  # code doesn't know what it is nested in
        field = field.replace("make.step", "step").replace("Net.activate.", "activate.")
    assert field in before.differences(survey(trainer))


@pytest.mark.parametrize(
    "change",
    [
        "flags.log_directory = '/elsewhere'",
        "unrelated = 3",
        "settings['unread'] = 3",
        "model.note = 3",
        "helpers.twice = None",
        "mask.mul_(2)",
        "model.first.weight.data.mul_(2)",
        "optimizer.param_groups[0]['eps'] = float('1e-8')",
        "optimizer.param_groups[0]['lr'] = 0.1",
    ],
)
def test_what_a_graph_does_not_bake_leaves_the_key_alone(trainer, change):
    before = survey(trainer)
    exec(change, vars(trainer))
    assert before.guard.holds()
    assert survey(trainer).identity == before.identity


@pytest.mark.parametrize(
    ("start", "change"),
    [
        (
            "g = torch.compile(lambda: mask + 1, backend='eager'); A = 1;"
            "step = functools.wraps(g)(lambda: g() * A)",
            "A = 2",
        ),
        (
            "model = torch.compile(model, backend='eager')",
            "model.register_forward_hook(lambda *_: None)",
        ),
        (
            "steps = [make(w) for w in (1, 1, 2)]; step = lambda: [s() for s in steps]",
            "steps[1] = make(2)",
        ),
        ("pair = (lambda: 1, lambda: 2); f = pair[0]; step = lambda: (pair, f())", "f = pair[1]"),
        (
            "settings = type('Own', (dict,), {})(); settings.gain = 1\n"
            "step = lambda: settings.gain",
            "settings.gain = 2",
        ),
        (
            "import enum; task = enum.Enum('Task', 'A', module='trainer').A; task.gain = 1\n"
            "step = lambda: task.gain",
            "task.gain = 2",
        ),
        ("name = type('Own', (str,), {'gain': 1})(); step = lambda: name.gain", "name.gain = 2"),
        (
            "import threading; own = type('Own', (threading.local,), {})(); own.gain = 1\n"
            "step = lambda: own.gain",
            "own.gain = 2",
        ),
        (
            "model.norm.running_var.gain = 1; step = lambda: model.norm.running_var.gain",
            "model.norm.running_var.gain = 2",
        ),
        ("step = lambda: getattr(mask, 'gain', 1)", "mask.gain = 2"),
        (
            "f = torch.func.grad(torch.dot); step = lambda: f(mask, mask)",
            "f = torch.func.grad(torch.dot, argnums=1)",
        ),
        (
            "last = model.first.bias * 2; step = lambda: last.shape",
            "last = model.first.weight * 2",
        ),
        (
            "import logging; logging.getLogger('asked').setLevel(30)\n"
            "step = lambda: logging.getLogger('asked').isEnabledFor(10)",
            "logging.getLogger('asked').setLevel(10)",
        ),
        ("import logging; log = logging.Logger('read'); step = lambda: log.level", "log.level = 9"),
        ("step = lambda *, gain=1: gain", "step.__kwdefaults__ = {'gain': 2}"),
        ("step = lambda *, gain=1: gain", "step.__kwdefaults__['gain'] = 2"),
    ],
)
def test_wrappers_closures_and_subclasses_hide_nothing(trainer, start, change):
    assert_noticed(trainer, start, change)


@pytest.mark.parametrize(
    "read", ["numpy.fromfile(FILE)", "io.FileIO(FILE).close()", "safetensors.numpy.load_file(FILE)"]
)
def test_a_file_that_is_opened_outside_python_is_read(trainer, tmp_path, read):
    trainer.FILE = str(tmp_path / "table")
    save = "safetensors.numpy.save_file({{'table': numpy.ones({})}}, FILE)"
    start = f"import io, numpy, safetensors.numpy; {save.format(1)}; step = lambda: {read}"
    assert_noticed(trainer, start, save.format(2))


@pytest.mark.parametrize(
    ("start", "read", "assign"),
    [
        ("import collections; held = collections.deque(maxlen=1)", "held[0]", "held.append({})"),
        ("held = type('Own', (), {'__slots__': ['gain']})()", "held.gain", "held.gain = {}"),
        ("held = lambda gain: gain", "held()", "held.__defaults__ = ({},)"),
    ],
)
def test_a_new_value_at_the_address_of_the_old_one_is_noticed(trainer, start, read, assign):
    exec(f"{start}; step = lambda: {read}; {assign.format('GAIN / 7')}", vars(trainer))
    before = survey(trainer)
    # Python gives the memory of an object that it frees to one of the next.
    for divisor in range(8, 50):
        exec(assign.format(f"GAIN / {divisor}"), vars(trainer))
        assert not before.guard.holds()
    assert survey(trainer).identity != before.identity


@pytest.fixture(params=["watched", "compared in C", "compared in Python"])
def any_way(request, monkeypatch):
    """Each way of finding a change. Before Python 3.12 the first two are one."""
    assert _loops.native()
    if request.param != "watched":
        monkeypatch.setattr(_dicts, "watcher", lambda: None)
    if request.param == "compared in Python":
        monkeypatch.setattr(_loops, "native", lambda: None)


@pytest.mark.parametrize(
    ("change", "holds"),
    [
        ("", True),
        ("held['b'] = float('2.5')", True),
        ("held['b'] = held.pop('b')", True),
        ("held['a'] = True", False),
        ("held['c'] = held.pop('b')", False),
        ("held['a'] = held.pop('a')", False),
        ("held['c'] = None", False),
        ("del held['b']", False),
        ("empty[0] = 0", False),
        ("ordered.move_to_end('a')", False),
    ],
)
def test_any_change_to_a_dict_is_noticed(trainer, any_way, change, holds):
    held = {"a": 1, "b": 2.5}
    vars(trainer).update(held=held, empty={}, ordered=collections.OrderedDict(held))
    exec("step = lambda: repr((held, empty, ordered))", vars(trainer))
    before = survey(trainer)
    exec(change, vars(trainer))
    assert [before.guard.holds(), before.guard.holds()] == [holds, holds]


def test_only_the_dicts_that_changed_are_looked_at_in_python():
    dicts = [{}, {"a": 1}, {}, {"b": 2, "c": 3}]
    sealed = _dicts.Dicts(dicts)
    assert list(sealed.maybe_changed()) == []
    dicts[0]["new"], dicts[3]["b"] = 0, 4
    assert list(sealed.maybe_changed()) == [0, 3]


class Plain:
    def __init__(self):
        self.a, self.b = 1, 2


def among_many(*dicts):
    """With enough others that a few writes are looked up, where a few dicts would be compared."""
    return _dicts.Dicts([*dicts, *({} for _ in range(200))])


@pytest.mark.parametrize(
    "holder",
    ["Plain()", "nn.Identity()", "type('Kind', (), {})", "types.ModuleType('m')", "lambda: 0"],
)
@pytest.mark.parametrize(
    "write",
    [
        "one.a = object()",
        "del one.a; one.a = object()",
        "one.c = object()",
        "del one.b; one.b = []",
    ],
)
def test_an_assignment_is_noticed_however_python_has_specialised_it(holder, write):
    scope = dict(globals())
    exec(f"def write(one): {write}", scope)
    for turn in range(40):
        one = eval(holder)
        one.a, one.b = 1, 2
        # Until its dict is asked for, an object has none, and Python writes to it in another way.
        for _ in range(turn % 3 * 10):
            scope["write"](one)
        held = reading.classes.members(one) if type(one) is type else vars(one)
        for _ in range(3):
            sealed, alive = among_many(held), list(held.values())
            scope["write"](one)
            assert list(sealed.maybe_changed()) == [0], alive


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
@pytest.mark.parametrize(
    "write",
    [
        "full.clear()",
        "full.popitem()",
        "full.pop('a')",
        "full.setdefault('b')",
        "full |= {'a': 2}",
        "empty.update(full)",
        "empty.__init__(a=1)",
        "exec('global a; a = 2', full)",
    ],
)
def test_every_method_that_writes_to_a_dict_is_noticed(kind, write):
    scope = {"empty": kind(), "full": kind(a=1, __builtins__={})}
    sealed = among_many(*scope.values())
    exec(write, scope)
    assert list(sealed.maybe_changed()) == [int(not write.startswith("empty"))]


@pytest.mark.parametrize("writes", [0, 20, _dicts.WRITES_KEPT, 3 * _dicts.WRITES_KEPT])
def test_a_change_is_not_lost_among_other_writes(writes):
    quiet, busy = {"a": 1}, {}
    sealed, _ = _dicts.Dicts([quiet, *({} for _ in range(20_000))]), among_many(busy)
    quiet["a"] = 2
    for number in range(writes):
        busy["count"] = number
    assert list(sealed.maybe_changed()) == [0]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Python reports no writes to dicts")
def test_only_the_dicts_that_were_written_to_are_compared(monkeypatch):
    held = {"a": 1}
    sealed, compared = among_many({}, held), []
    keep_changed = _loops.native().keep_changed

    def counting(*args):
        compared.append(args[-1])
        return keep_changed(*args)

    monkeypatch.setattr(_loops.native(), "keep_changed", counting)
    assert list(sealed.maybe_changed()) == []
    held["a"] = 2
    assert list(sealed.maybe_changed()) == [1]
    sealed.accept(sealed.mark())
    assert list(sealed.maybe_changed()) == []
    held["a"] = 3
    assert list(sealed.maybe_changed()) == [1]
    assert compared == [1, 1]


@pytest.mark.parametrize(
    "change",
    [
        "f.__code__ = (lambda a, *, b: 1).__code__",
        "f.__defaults__ = (1,)",
        "f.__kwdefaults__ = None",
        "one.__dict__ = dict(vars(one))",
        "del one.a",
        "x.register_hook(print)",
    ],
)
def test_a_change_to_an_attribute_that_no_dict_holds_is_noticed(change):
    f, one, x = lambda a, *, b=1: 0, Plain(), torch.ones(1, requires_grad=True)
    names = ["__code__", "__defaults__", "__kwdefaults__", "__dict__", "a", "_backward_hooks"]
    sealed = _attributes.Attributes([f, f, f, one, one, x], names)
    before, are_same, after = (
        sys.getrefcount(vars(one)),
        sealed.are_same(),
        sys.getrefcount(vars(one)),
    )
    assert are_same and after == before
    exec(change, {"f": f, "one": one, "x": x})
    assert not sealed.are_same()


@pytest.mark.parametrize(("holder", "name"), [(nn.functional, "dropout"), (nn.Linear, "forward")])
def test_a_patched_layer_is_noticed(trainer, monkeypatch, holder, name):
    before = survey(trainer)
    monkeypatch.setattr(holder, name, trainer.helpers.reduce)
    assert not before.guard.holds()
    assert survey(trainer).identity != before.identity


KINDS = """
class Meta(type):
    gain = 1
    twice = property(lambda kind: 2 * HALF)

HALF = 1

class Alike(type):
    __eq__, __hash__ = lambda kind, other: True, lambda kind: 0

class Orphan(type):
    __mro__ = property(lambda kind: (object,))

class One:
    gain = 1

class Two:
    gain = 2

class Both(One, Two):
    pass

class Table(dict):
    gain = 1

def step():
    read = getattr(held, "gain", 0), getattr(held, "twice", 0)
    return One, Two, read, held or model(mask.expand(2, 4))
"""


@pytest.mark.parametrize(
    ("held", "change"),
    [
        ("Meta('Held', (), {})", "Meta.gain = 2"),
        ("Meta('Held', (), {})", "HALF = 3"),
        ("Alike('Held', (Alike('First', (), {'gain': 1}),), {})", "held.__base__.gain = 2"),
        ("Orphan('Held', (), {'gain': 1})()", "type(held).gain = 2"),
        ("Both()", "Both.__bases__ = (Two, One)"),
        ("One()", "held.__class__ = Two"),
        ("One()", "held.__dict__ = {'gain': 2}"),
        ("argparse.Namespace(gain=1)", "held.__dict__ = {'gain': 2}"),
        ("Table()", "held.__class__ = type('Other', (dict,), {'gain': 2})"),
        ("None", "model.drop.__class__ = nn.Dropout1d"),
        ("None", "model.drop.__dict__ = vars(model.drop) | {'p': 0.5}"),
        ("None", "optimizer.__class__ = torch.optim.Adam"),
    ],
)
def test_whatever_decides_where_an_attribute_is_found_is_watched(trainer, held, change):
    assert_noticed(trainer, f"{KINDS}\nheld = {held}", change)


MAKERS = """
INIT = NEW = CALL = KIND = OTHER = 1

class Counting(type):
    def __init__(kind, *parts):
        kind.number = KIND

    def __call__(kind):
        return (super().__call__(), CALL)[0]

class Base(metaclass=Counting):
    def __new__(kind):
        return (super().__new__(kind), NEW)[0]

    def __init__(self):
        self.gain = INIT

    def read(self):
        return self.gain

class Loss(Base):
    def __init__(self):
        super().__init__()

    def __call__(self):
        return super().read()

class Other:
    def __init__(self):
        self.gain = OTHER

loss, other = Loss(), Other()
"""


@pytest.mark.parametrize("name", ["INIT", "NEW", "CALL", "KIND", "OTHER"])
@pytest.mark.parametrize(
    ("body", "counted"), [("loss()", []), ("Loss()()", ["INIT", "NEW", "CALL"])]
)
def test_a_constructor_counts_if_the_step_reaches_its_class(trainer, body, counted, name):
    exec(f"{MAKERS}\nstep = lambda: (loss, other, {body})", vars(trainer))
    before = survey(trainer)
    setattr(trainer, name, 2)
    assert before.guard.holds() == (name not in counted)
    assert (survey(trainer).identity == before.identity) == (name not in counted)


def test_a_parameter_that_becomes_a_subclass_is_noticed_and_refused(trainer):
    before = survey(trainer)
    trainer.model.first.weight.__class__ = type("Quantized", (nn.Parameter,), {})
    assert not before.guard.holds()
    with pytest.raises(megaaot.UsageError, match="Quantized"):
        survey(trainer)


def rename_floor(kind):
    kind.ceiling = kind.floor
    del kind.floor


@pytest.mark.parametrize("change", [lambda kind: setattr(kind, "floor", 1.0), rename_floor])
@pytest.mark.parametrize("view", [types.MappingProxyType, collections.ChainMap, dict, lambda _: {}])
def test_a_class_is_watched_however_its_metaclass_shows_it(trainer, view, change):
    members = vars(type)["__dict__"].__get__
    meta = type("Meta", (type,), {"__dict__": property(lambda kind: view(members(kind)))})
    trainer.model.__class__ = meta("Odd", (trainer.Net,), {"__module__": "trainer"})
    type(trainer.model).floor = 0.5
    before = survey(trainer)
    assert before.guard.holds()
    change(type(trainer.model))
    assert not before.guard.holds()
    assert survey(trainer).identity != before.identity


@pytest.mark.parametrize(
    "make",
    [
        lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 9),
        lambda o: torch.optim.lr_scheduler.OneCycleLR(o, 0.1, 9, cycle_momentum=False),
        lambda o: torch.optim.swa_utils.SWALR(o, 0.1),
    ],
)
def test_a_scheduler_is_not_in_the_key(trainer, make):
    before = survey(trainer)
    scheduler = make(trainer.optimizer)
    after = survey(trainer)
    scheduler.step()
    assert after.identity == before.identity
    assert after.guard.holds()


def test_a_cycled_momentum_is_not_in_the_key_and_the_other_beta_is(trainer):
    scheduler = torch.optim.lr_scheduler.OneCycleLR(trainer.optimizer, 0.1, 9)
    before = survey(trainer)
    scheduler.step()
    assert before.guard.holds()
    trainer.optimizer.param_groups[0]["betas"] = (0.9, 0.5)
    assert not before.guard.holds()
    assert before.differences(survey(trainer)) == ["optimizer.0.betas"]


def test_a_scalers_settings_are_in_the_key_and_its_scale_is_not(trainer):
    scaler = trainer.mask = torch.GradScaler("cpu")
    exec("step = lambda: mask.scale(torch.ones(1))", vars(trainer))
    with pytest.raises(megaaot.UsageError, match=r"GradScaler trainer\.mask; add it to `state`"):
        survey(trainer)
    before = survey(trainer, scaler=scaler)
    scaler.load_state_dict(scaler.state_dict() | {"scale": 8.0, "_growth_tracker": 5})
    assert survey(trainer, scaler=scaler).identity == before.identity
    scaler.set_growth_interval(7)
    assert not before.guard.holds()
    assert before.differences(survey(trainer, scaler=scaler)) == ["scaler.growth_interval"]


def test_an_averaged_models_count_matters_only_to_a_step_that_updates_it(trainer, monkeypatch):
    average = trainer.mask = torch.optim.swa_utils.AveragedModel(trainer.model)
    monkeypatch.setattr(_tensors, "on_gpu", lambda tensor: tensor is not average.n_averaged)
    for step, holds in [
        ("lambda: mask(torch.ones(2, 4))", True),
        ("lambda: mask.n_averaged + 1", False),
    ]:
        exec(f"step = {step}", vars(trainer))
        vars(trainer).pop("_list", None)
        before = survey(trainer, average=average)
        average.update_parameters(trainer.model)
        assert before.guard.holds() == holds


def test_a_step_that_asks_about_its_job_has_the_answer_in_its_key(trainer, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    exec("step = lambda: torch.distributed.is_initialized()", vars(trainer))
    before = survey(trainer)
    dist = torch.distributed
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert not before.guard.holds()
        assert any(
            name.endswith("is_initialized()") for name in before.differences(survey(trainer))
        )
    finally:
        dist.destroy_process_group()


def test_modes_are_in_the_key(trainer):
    before = survey(trainer)
    with torch.no_grad():
        assert not before.guard.holds()
        assert before.differences(survey(trainer)) == ["mode.grad"]
    torch.set_float32_matmul_precision("high")
    try:
        assert not before.guard.holds()
        assert before.differences(survey(trainer)) == ["mode.matmul_fp32"]
    finally:
        torch.set_float32_matmul_precision("highest")


UNDONE = """
def step():
    global GAIN, fresh
    GAIN = fresh = 5
    flags.clip = 9
    model.cache = 1
    Net.floor = 2.0
    model.sizes.pop()
    del settings["smoothing"]
    model.eval()
"""


def test_what_a_call_writes_is_undone(trainer):
    exec(UNDONE, vars(trainer))
    survey(trainer)
    assert (trainer.GAIN, trainer.flags.clip, trainer.Net.floor) == (2, 1.0, 0.0)
    assert (trainer.model.sizes, trainer.settings) == ([1, 2], {"smoothing": 0.0})
    assert trainer.model.drop.training
    assert not hasattr(trainer.model, "cache") and not hasattr(trainer, "fresh")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch can't script")
def test_a_scripted_function_is_in_the_key_and_a_scripted_module_is_refused(trainer):
    trainer.mask = torch.jit.script(trainer.helpers.twice)
    exec("step = lambda: mask(torch.ones(1))", vars(trainer))
    before = survey(trainer)
    trainer.mask = torch.jit.script(trainer.helpers.thrice)
    assert before.differences(survey(trainer)) == ["trainer.mask"]
    trainer.mask = torch.jit.script(nn.Tanh())
    del trainer._list
    with pytest.raises(megaaot.UsageError, match="mask is a TorchScript module"):
        survey(trainer)


@pytest.mark.parametrize(
    "hold",
    [
        lambda a, b: {1: a, "1": b},
        lambda a, b: {"x.y": a, "x": {"y": b}},
        lambda a, b: {a, b},
        lambda a, b: {1.5: a, 0: b},
    ],
)
def test_tensors_whose_paths_read_alike_are_each_an_input(trainer, hold):
    tensors = torch.ones(4), torch.zeros(4)
    trainer.mask = hold(*tensors)
    exec("step = lambda: list(mask)", vars(trainer))
    assert {*map(id, survey(trainer).extras().values())} == {*map(id, tensors)}


@pytest.mark.parametrize(
    "hold", [lambda a, b: {1: a, "1": b}, lambda a, b: {"x.y": a, "x": {"y": b}}]
)
def test_state_tensors_whose_paths_read_alike_are_refused(trainer, hold):
    trainer.model.mask = hold(torch.ones(4), torch.zeros(4))
    with pytest.raises(megaaot.UsageError, match=r"two tensors would be named model\.mask\."):
        survey(trainer)


def test_an_input_with_the_name_of_a_tensor_in_reach_is_refused(trainer):
    call = _call.Call(["trainer"], ({"mask": torch.zeros(4)},), {})
    with pytest.raises(megaaot.UsageError, match=r"named trainer\.mask; rename an argument"):
        call.check(trainer.mask.device, survey(trainer).extras())


def test_a_tensor_in_reach_is_an_input_and_a_parameter_must_be_state(trainer):
    assert list(survey(trainer).extras()) == ["trainer.mask"]
    trainer.mask = nn.Linear(1, 1)
    exec("step = lambda: mask(torch.ones(1)); del _list", vars(trainer))
    with pytest.raises(
        megaaot.UsageError, match=r"trainer\.mask\.weight; add its module to `state`"
    ):
        survey(trainer)
