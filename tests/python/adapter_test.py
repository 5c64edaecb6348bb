"""The adapter's key and state logic, with CPU tensors standing in for the GPU's."""

import collections
import dataclasses
import importlib
import itertools
import json
import os
import subprocess
import sys
import textwrap
import types

import pytest
import torch
from torch import nn

os.environ["MEGAAOT_ON_MISS"] = "error"
sys.path.insert(0, os.path.abspath("python"))
megaaot = importlib.import_module("megaaot")
_call, _dicts, _key, _state, _tensors, _trees = (
    importlib.import_module(f"megaaot.torch._{name}")
    for name in ("call", "dicts", "key", "state", "tensors", "trees")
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
        return torch.where(x > self.floor, x, x * slope * GAIN)

def make(scale):
    def step(x):
        import late
        with precision:
            loss = helpers.reduce(model(x * mask)) * scale + settings["smoothing"] + late.BIAS
        loss.backward()
        clip(model.parameters(), flags.clip)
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
    )
    (tmp_path / "late.py").write_text("BIAS = 0\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(_tensors, "on_gpu", lambda tensor: True)
    yield importlib.import_module("trainer")
    for name in ("trainer", "helpers", "late"):
        sys.modules.pop(name, None)


def survey(trainer, **more):
    state = {"model": trainer.model, "optimizer": trainer.optimizer, **more}
    return _key.survey(trainer.step, state, trainer.config, _state.take_inventory(state))


def assert_noticed(trainer, start, change):
    exec(start, vars(trainer))
    before = survey(trainer)
    assert before.watch.holds()
    exec(change, vars(trainer))
    assert not before.watch.holds()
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
        ("step.__closure__[0].cell_contents = 2.0", "make.step.scale"),
        ("Net.activate.__defaults__ = (0.2,)", "Net.activate.slope"),
        ("Net.floor = 1.0", "Net.floor"),
        ("clip = functools.partial(clip.func, norm_type=1)", "trainer.clip"),
        ("precision.fast_dtype = torch.float16", "trainer.precision"),
        ("mask = torch.ones(1)", "trainer.mask"),
        ("mask.resize_(1)", "trainer.mask"),
        ("mask.data = mask.view(torch.int32)", "trainer.mask"),
        ("config['seed'] = 2", "config.seed"),
        ("model.drop.p = 0.2", "model.drop"),
        ("model.sizes.append(3)", "model"),
        ("model.eval()", "model.training"),
        ("model.norm.eval()", "model"),
        ("model.first.bias.requires_grad_(False)", "model.first"),
        ("model.first.weight.data = torch.ones(4, 4).t()", "model.first"),
        ("model.double()", "model.first"),
        ("model.drop = nn.Identity()", "model.drop"),
        ("model.first.register_forward_hook(lambda *_: None)", "model.first"),
        (
            "model.first.weight.register_hook(lambda grad: grad)",
            "model.first.weight._backward_hooks",
        ),
        ("model.first.weight.clip = 2", "model.first.weight.clip"),
        ("optimizer.clip = 2", "optimizer.clip"),
        ("optimizer.param_groups[0]['weight_decay'] = 0.1", "optimizer.0.weight_decay"),
        ("optimizer.param_groups[0]['betas'] = (0.5, 0.9)", "optimizer.0.betas"),
    ],
)
def test_a_change_to_what_the_step_reaches_is_noticed_and_named(trainer, change, field):
    before = survey(trainer)
    assert before.watch.holds()
    exec(change, vars(trainer))
    assert not before.watch.holds()
    assert field in before.differences(survey(trainer))


@pytest.mark.parametrize(
    "change",
    [
        "flags.log_directory = '/elsewhere'",
        "unrelated = 3",
        "mask.mul_(2)",
        "model.first.weight.data.mul_(2)",
        "optimizer.param_groups[0]['eps'] = float('1e-8')",
        "optimizer.param_groups[0]['lr'] = 0.1",
    ],
)
def test_what_a_graph_does_not_bake_leaves_the_key_alone(trainer, change):
    before = survey(trainer)
    exec(change, vars(trainer))
    assert before.watch.holds()
    assert survey(trainer).identity == before.identity


@pytest.mark.parametrize(
    ("start", "change"),
    [
        (
            "g = torch.compile(step); A = 1; step = functools.wraps(g)(lambda x: g(x) * A)",
            "A = 2",
        ),
        ("model = torch.compile(model)", "model.register_forward_hook(lambda *_: None)"),
        ("steps = [make(w) for w in (1, 1, 2)]; step = lambda: steps", "steps[1] = make(2)"),
        ("pair = (lambda: 1, lambda: 2); f = pair[0]; step = lambda: (pair, f)", "f = pair[1]"),
        ("settings = type('Own', (dict,), {})(); settings.gain = 1", "settings.gain = 2"),
        ("step = lambda *, gain=1: gain", "step.__kwdefaults__ = {'gain': 2}"),
        ("step = lambda *, gain=1: gain", "step.__kwdefaults__['gain'] = 2"),
    ],
)
def test_wrappers_closures_and_subclasses_hide_nothing(trainer, start, change):
    assert_noticed(trainer, start, change)


@pytest.mark.parametrize(
    ("start", "assign"),
    [
        ("import collections; held = collections.deque(maxlen=1)", "held.append({})"),
        ("held = type('Own', (), {'__slots__': ['gain']})()", "held.gain = {}"),
        ("held = lambda gain: gain", "held.__defaults__ = ({},)"),
    ],
)
def test_a_new_value_at_the_address_of_the_old_one_is_noticed(trainer, start, assign):
    exec(f"{start}; step = lambda: held.gain; {assign.format('GAIN / 7')}", vars(trainer))
    before = survey(trainer)
    # Python gives the memory of an object that it frees to one of the next.
    for divisor in range(8, 50):
        exec(assign.format(f"GAIN / {divisor}"), vars(trainer))
        assert not before.watch.holds()
    assert survey(trainer).identity != before.identity


@pytest.mark.parametrize("is_built", [True, False])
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
def test_any_change_to_a_dict_is_noticed(trainer, monkeypatch, is_built, change, holds):
    assert _dicts.native()
    if not is_built:
        monkeypatch.setattr(_dicts, "native", lambda: None)
    held = {"a": 1, "b": 2.5}
    vars(trainer).update(held=held, empty={}, ordered=collections.OrderedDict(held))
    exec("step = lambda: (held, empty, ordered)", vars(trainer))
    before = survey(trainer)
    exec(change, vars(trainer))
    assert before.watch.holds() == holds


def test_only_the_dicts_that_changed_are_looked_at_in_python():
    dicts = [{}, {"a": 1}, {}, {"b": 2, "c": 3}]
    sealed = _dicts.Dicts(dicts)
    assert sealed.doubtful() == []
    dicts[0]["new"], dicts[3]["b"] = 0, 4
    assert sealed.doubtful() == [(dicts[0], []), (dicts[3], ["b", 2, "c", 3])]


@pytest.mark.parametrize(("holder", "name"), [(nn.functional, "dropout"), (nn.Linear, "forward")])
def test_a_patched_layer_is_noticed(trainer, monkeypatch, holder, name):
    before = survey(trainer)
    monkeypatch.setattr(holder, name, trainer.helpers.reduce)
    assert not before.watch.holds()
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
    return One, Two, held.gain, held.twice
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
    assert before.watch.holds() == (name not in counted)
    assert (survey(trainer).identity == before.identity) == (name not in counted)


def test_a_parameter_that_becomes_a_subclass_is_noticed_and_refused(trainer):
    before = survey(trainer)
    trainer.model.first.weight.__class__ = type("Quantized", (nn.Parameter,), {})
    assert not before.watch.holds()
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
    assert before.watch.holds()
    change(type(trainer.model))
    assert not before.watch.holds()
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
    assert after.watch.holds()


def test_a_cycled_momentum_is_not_in_the_key_and_the_other_beta_is(trainer):
    scheduler = torch.optim.lr_scheduler.OneCycleLR(trainer.optimizer, 0.1, 9)
    before = survey(trainer)
    scheduler.step()
    assert before.watch.holds()
    trainer.optimizer.param_groups[0]["betas"] = (0.9, 0.5)
    assert not before.watch.holds()
    assert before.differences(survey(trainer)) == ["optimizer.0.betas"]


def test_a_scalers_settings_are_in_the_key_and_its_scale_is_not(trainer):
    scaler = trainer.mask = torch.GradScaler("cpu")
    with pytest.raises(megaaot.UsageError, match=r"GradScaler trainer\.mask; add it to `state`"):
        survey(trainer)
    before = survey(trainer, scaler=scaler)
    scaler.load_state_dict(scaler.state_dict() | {"scale": 8.0, "_growth_tracker": 5})
    assert survey(trainer, scaler=scaler).identity == before.identity
    scaler.set_growth_interval(7)
    assert not before.watch.holds()
    assert before.differences(survey(trainer, scaler=scaler)) == ["scaler.growth_interval"]


def test_an_averaged_models_count_matters_only_to_a_step_that_updates_it(trainer, monkeypatch):
    average = trainer.mask = torch.optim.swa_utils.AveragedModel(trainer.model)
    monkeypatch.setattr(_tensors, "on_gpu", lambda tensor: tensor is not average.n_averaged)
    for step, holds in [("step", True), ("lambda: mask.update_parameters(model)", False)]:
        exec(f"step = {step}", vars(trainer))
        before = survey(trainer, average=average)
        average.update_parameters(trainer.model)
        assert before.watch.holds() == holds


def test_a_step_that_asks_about_its_job_has_the_answer_in_its_key(trainer, monkeypatch):
    exec("step = lambda: torch.distributed.is_initialized()", vars(trainer))
    before = survey(trainer)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    assert before.differences(survey(trainer)) == ["distributed.is_initialized"]


def test_modes_are_in_the_key(trainer):
    before = survey(trainer)
    with torch.no_grad():
        assert not before.watch.holds()
        assert before.differences(survey(trainer)) == ["mode.grad"]
    torch.set_float32_matmul_precision("high")
    try:
        assert not before.watch.holds()
        assert before.differences(survey(trainer)) == ["mode.matmul_fp32"]
    finally:
        torch.set_float32_matmul_precision("highest")


def test_another_process_elsewhere_has_the_same_key_until_a_file_changes(trainer, tmp_path):
    def fields(folder):
        code = f"""
            import sys, json; sys.path[:0] = [{str(folder)!r}, "python"]
            from megaaot.torch import _key, _state, _tensors
            import trainer as t
            _tensors.on_gpu = lambda tensor: True
            state = dict(model=t.model, optimizer=t.optimizer)
            inventory = _state.take_inventory(state)
            print(json.dumps(_key.survey(t.step, state, t.config, inventory).fields))
        """
        return json.loads(
            subprocess.check_output([sys.executable, "-B", "-c", textwrap.dedent(code)])
        )

    (tmp_path / "copy").mkdir()
    for file in tmp_path.glob("*.py"):
        (tmp_path / "copy" / file.name).write_text(file.read_text().replace(".sum()", ".mean()"))
    here, there = fields(tmp_path), fields(tmp_path / "copy")
    assert [name for name in here | there if here.get(name) != there.get(name)] == [
        "source:helpers.py"
    ]
    assert str(tmp_path) not in json.dumps(here)


def test_running_the_step_can_be_undone(trainer):
    before = survey(trainer)
    before.watch.save()
    exec(
        "GAIN = 5; flags.clip = 9; model.cache = 1; model.sizes.pop(); model.eval()", vars(trainer)
    )
    before.watch.restore()
    assert before.watch.holds()
    assert survey(trainer).identity == before.identity


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_function_is_in_the_key_and_a_scripted_module_is_refused(trainer):
    trainer.mask = torch.jit.script(trainer.helpers.twice)
    assert "twice" in survey(trainer).fields.values()
    for holder in (trainer.model, trainer):
        holder.mask = torch.jit.script(nn.Tanh())
        with pytest.raises(megaaot.UsageError, match="mask is a TorchScript module"):
            survey(trainer)
        del holder.mask


@pytest.mark.parametrize("is_state", [False, True])
@pytest.mark.parametrize(
    "hold",
    [lambda a, b: {1: a, "1": b}, lambda a, b: {"x.y": a, "x": {"y": b}}, lambda a, b: {a, b}],
)
def test_tensors_whose_paths_read_alike_are_refused(trainer, is_state, hold):
    (trainer.model if is_state else trainer).mask = hold(torch.ones(4), torch.zeros(4))
    with pytest.raises(megaaot.UsageError, match=r"two tensors would be named \w+\.mask\."):
        survey(trainer)


def test_a_key_that_is_named_by_its_place_is_not_taken_for_a_number(trainer):
    trainer.mask = {key: torch.ones(4) for key in (1, 1.5, 2)}
    assert [*map(id, survey(trainer).extras.values())] == [*map(id, trainer.mask.values())]


@pytest.mark.parametrize(
    ("names", "args", "kwargs", "name"),
    [(["arg1"], (1, 2), {}, "arg1"), ([], (1,), {"arg0": 2}, "arg0"), (["x"], (1,), {"x": 2}, "x")],
)
def test_two_arguments_of_one_name_are_refused(names, args, kwargs, name):
    with pytest.raises(megaaot.UsageError, match=f"two arguments would be named {name}; rename"):
        _call.Call(names, args, kwargs)


def test_an_input_with_the_name_of_a_tensor_in_reach_is_refused(trainer):
    call = _call.Call(["trainer"], ({"mask": torch.zeros(4)},), {})
    with pytest.raises(megaaot.UsageError, match=r"named trainer\.mask; rename an argument"):
        call.check(trainer.mask.device, survey(trainer).extras)


def test_a_tensor_in_reach_is_an_input_and_a_parameter_must_be_state(trainer):
    assert list(survey(trainer).extras) == ["trainer.mask"]
    trainer.mask = nn.Linear(1, 1)
    with pytest.raises(
        megaaot.UsageError, match=r"trainer\.mask\.weight; add its module to `state`"
    ):
        survey(trainer)


OPTIMIZERS = [
    lambda p: torch.optim.AdamW(p, fused=True),
    lambda p: torch.optim.Adam(p, amsgrad=True, weight_decay=0.1),
    lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9, nesterov=True),
    lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9, foreach=True),
    lambda p: torch.optim.SGD(p, lr=0.1),
]


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_the_state_that_is_made_ahead_trains_as_the_optimizers_own(trainer, make):
    results = []
    for is_ahead in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1))
        model[1].weight = model[0].weight
        model[2].bias.requires_grad_(False)
        optimizer = make(model.parameters())
        slots = _state.take_inventory({"m": model, "o": optimizer}).slots if is_ahead else []
        assert "m.1.weight" not in [slot.name for slot in slots]
        for slot in (slot for slot in slots if slot.home):
            slot.home[0][slot.home[1]] = torch.zeros_like(slot.tensor, device="cpu")
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.ones(2, 3)).sum().backward()
            optimizer.step()
        held = [t for p in model.parameters() for t in (p, *optimizer.state.get(p, {}).values())]
        results.append([tensor.tolist() for tensor in held])
    assert results[0] == results[1]


def hiding_its_step(parameters):
    lies = {"__dict__": property(lambda _: {}), "__mro__": property(lambda _: (torch.optim.SGD,))}
    meta = type("Meta", (type,), lies)
    return meta("Custom", (torch.optim.SGD,), {"step": lambda self: None})(parameters)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (torch.optim.NAdam, "is a NAdam, whose initial state"),
        (hiding_its_step, "is a Custom, whose initial state"),
        (lambda p: torch.optim.SGD(p, momentum=0.9, dampening=0.1), "has dampening"),
        (lambda p: "text", "it takes modules, optimizers, GradScalers and tensors"),
        (lambda p: torch.optim.Adam(p, differentiable=True), "is differentiable"),
        (lambda p: torch.optim.lr_scheduler.StepLR(torch.optim.SGD(p), 1), "is a scheduler"),
    ],
)
def test_state_that_cannot_be_started_rightly_is_refused(trainer, make, cause):
    with pytest.raises(megaaot.UsageError, match=cause):
        _state.take_inventory(
            {"model": trainer.model, "optimizer": make(trainer.model.parameters())}
        )


def test_state_or_an_input_whose_memory_was_freed_is_refused(trainer):
    weight = trainer.model.first.weight
    call = _call.Call(["x"], (weight.detach()[1:],), {})
    weight.untyped_storage().resize_(0)
    with pytest.raises(megaaot.UsageError, match=r"model\.first\.weight .*memory was freed"):
        _state.take_inventory({"model": trainer.model})
    with pytest.raises(megaaot.UsageError, match=r"^x .*memory was freed"):
        call.check(weight.device, {})


def test_a_tensor_that_needs_no_storage_is_not_taken_for_a_freed_one():
    def check(tensor):
        assert _tensors.check_memory("x", tensor) is None
        return tensor

    for tensor in (torch.ones(4, 0), torch.ones(4, device="meta"), torch.ones(4).to_sparse()):
        check(tensor)
    torch.vmap(check)(torch.ones(2, 2))


def test_state_on_the_host_is_refused():
    with pytest.raises(megaaot.UsageError, match=r"model\.weight is on cpu; move"):
        _state.take_inventory({"model": nn.Linear(1, 1)})


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Result:
    loss: torch.Tensor
    more: dict


def test_nested_outputs_are_rebuilt_from_copies():
    value = Result(torch.tensor(1.0), {"a b": [Pair(torch.tensor(2.0), None)], 3: "text"})
    tensors = {}
    _trees.flatten(value, "output", tensors)
    assert list(tensors) == ["output.loss", "output.more.a%20b.0.left"]
    rebuilt = _trees.builder(json.loads(json.dumps(_trees.encode(value, "output"))), tensors.get)()
    assert rebuilt == value
    assert rebuilt.loss.data_ptr() != value.loss.data_ptr()


def test_calls_that_need_different_graphs_have_different_keys():
    x = torch.ones(4, 6)
    calls = [
        (x, 1),
        (x[:3], 1),
        (x.double(), 1),
        (x.t().contiguous().t(), 1),
        (x, 2),
        (x, 1.0),
        ([x], 1),
        (x, x),
    ]
    made = [_call.Call(["x", "y"], call, {}) for call in calls]
    for a, b in itertools.combinations(made, 2):
        assert a.signature != b.signature
        assert (a.dims(), a.fields()) != (b.dims(), b.fields())
    assert made[0].dims() == {"x.0": 4, "x.1": 6}


def test_the_batches_for_verification_differ_and_keep_rows_together():
    labels = torch.arange(5)
    batch = {
        "ids": labels[:, None].repeat(1, 3),
        "labels": labels,
        "offsets": torch.tensor([0, 2, 5]),
    }
    rounds = [_call.vary(batch, index) for index in range(3)]
    assert len({tuple(sorted(one["labels"].tolist())) for one in rounds}) == 3
    for one in rounds:
        assert torch.equal(one["ids"][:, 0], one["labels"])
        assert torch.equal(one["offsets"], batch["offsets"])


def test_disabled_it_just_calls_the_function(monkeypatch):
    monkeypatch.setenv("MEGAAOT_DISABLE", "1")
    assert megaaot.torch.step(lambda x: x + 1, name="x", state={})(1) == 2
    with pytest.raises(megaaot.UsageError, match="on_miss must be one of"):
        megaaot.torch.step(print, name="x", state={}, on_miss="compile")
