"""What a step writes on the host, on a GPU and on the simulated one.

Each case needs the fixture `adapter`.
"""

import functools
import gc
import itertools
import types

import pytest
import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_names = itertools.count()


class Net(nn.Module):
    """`effect` is given the module and its output, and returns the output to go on with."""

    def __init__(self, effect):
        super().__init__()
        self.effect, self.linear = effect, nn.Linear(4, 4)
        self.frozen = nn.Parameter(torch.randn(4, 4), requires_grad=False)
        self.register_buffer("mean", torch.zeros(4))
        self.is_first, self.cache, self.seen = True, None, {}

    def forward(self, x):
        return self.effect(self, self.linear(x))


def make(effect, adapter=None, seed=0, **options):
    gc.collect()
    torch.manual_seed(seed)
    model = Net(effect).to(DEVICE)
    optimizer = torch.optim.SGD(model.linear.parameters(), lr=0.1)

    def function(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    state = {"model": model, "optimizer": optimizer}
    options = {"name": f"effect{next(_names)}"} | options
    step = adapter.torch.step(function, state=state, **options) if adapter else function
    return types.SimpleNamespace(model=model, step=step, batches=torch.randn(4, 3, 4).to(DEVICE))


def outcome(job, between=lambda model: None):
    trace = []
    for x in job.batches:
        model, loss = job.model, job.step(x)
        trace.append((loss, model.is_first, model.mean, model.cache is None, dict(model.seen)))
        between(model)
    return trace


def lowers_a_flag(model, y):
    was_first, model.is_first = model.is_first, False
    return y * 3 if was_first else y


def keeps_statistics(model, y):
    model.seen["peak"] = y.detach().max()
    model.seen["pair"] = y.detach().min(), 2
    return y


def rebinds_a_buffer(model, y):
    model.mean = 0.5 * model.mean + y.detach().mean(0)
    return y - model.mean


def carries_a_tuple(model, y):
    if model.cache is not None:
        y = y + model.cache[0].detach() * model.cache[1]
    model.cache = y.tanh(), y.detach().mean()
    return y


def carries_a_column(model, y):
    if model.cache is not None:
        y = y + model.cache[:, None]
    model.cache = y.detach()[:, -1]
    return y


def caches_weights(model, y):
    if model.cache is None:
        model.cache = model.frozen.t().contiguous()
    return y @ model.cache


def caches_a_view(model, y):
    if model.cache is None:
        model.cache = model.frozen[1]
    return y * model.cache


def uploads_a_table(model, y):
    if model.cache is None:
        values = torch.arange(1.0, 5.0, device=y.device)
        # The simulation has no uploads, so there it waits in another way.
        values = (
            torch.tensor(values.tolist(), device="cuda") if y.is_cuda else values * values[1].item()
        )
        model.cache = values.sqrt()
    return y * model.cache


@functools.cache
def table(size):
    return torch.arange(size, device=DEVICE).cos()


def uses_a_cached_function(model, y):
    return y * table(4)


HELPERS = {}


def keeps_a_helper(model, y):
    """As einops does. Its backend holds a module, and is found by the tensor's class."""
    if type(y) not in HELPERS:
        HELPERS[type(y)] = lambda x: x.tanh()
    return HELPERS[type(y)](y)


def caches_by_shape_and_device(model, y):
    model.cache = model.cache or {}
    if (key := (y.shape[-1], y.dtype, y.device)) not in model.cache:
        model.cache[key] = torch.arange(4, device=y.device).cos()
    return y * model.cache[key]


def maps_a_function(model, y):
    """PyTorch registers kernels of its own at the first vmap."""
    return torch.vmap(torch.sin)(y)


EFFECTS = [
    caches_by_shape_and_device,
    maps_a_function,
    keeps_a_helper,
    lowers_a_flag,
    keeps_statistics,
    rebinds_a_buffer,
    carries_a_tuple,
    carries_a_column,
    caches_weights,
    caches_a_view,
    uploads_a_table,
    uses_a_cached_function,
]


@pytest.mark.parametrize("effect", EFFECTS)
def test_one_call_records_all_that_a_job_with_other_weights_needs(adapter, effect):
    name = f"once{next(_names)}"
    HELPERS.clear()
    first = make(effect, adapter, name=name)
    first.step(first.batches[0])
    del first

    def between(model):
        model.frozen.data.mul_(0.5)

    expected = outcome(make(effect, seed=1), between)
    HELPERS.clear()
    later = make(effect, adapter, seed=1, name=name, on_miss="error")
    torch.testing.assert_close(outcome(later, between), expected)


@pytest.mark.parametrize("effect", [lowers_a_flag, carries_a_tuple, caches_weights])
def test_preparing_has_no_effect_and_records_the_call_after_too(adapter, effect):
    name = f"prepared{next(_names)}"
    first = make(effect, adapter, name=name)
    first.step.prepare(first.batches[0])
    assert (first.model.is_first, first.model.cache) == (True, None)
    del first
    later = make(effect, adapter, name=name, on_miss="error")
    torch.testing.assert_close(outcome(later), outcome(make(effect)))


@pytest.mark.parametrize("effect", [keeps_statistics, rebinds_a_buffer])
def test_an_assignment_at_every_call_needs_one_key_and_no_new_reading(adapter, monkeypatch, effect):
    job = make(effect, adapter)
    job.step(job.batches[0])
    key = job.step.key
    monkeypatch.setattr(adapter.torch._key.reading, "take", None)
    outcome(job)
    assert job.step.key == key


def test_each_assignment_goes_to_its_place_and_one_object_stays_one(adapter):
    def effect(model, y):
        model.mean.amax = y.detach().max()
        model.seen[model.linear] = y.detach().min()
        model.cache = model.twin = [y.detach().sum()]
        return y

    def run(job):
        for x in job.batches:
            job.step(x)
        assert job.model.cache is job.model.twin
        return job.model.mean.amax, job.model.seen[job.model.linear], job.model.cache

    torch.testing.assert_close(run(make(effect, adapter)), run(make(effect)))


def train_on_one_buffer(keep, adapter=None, view=lambda buffer: buffer[:3], rest=torch.detach):
    """The trainer fills one buffer with each batch, and the step keeps something of that buffer."""
    torch.manual_seed(0)
    model, kept = nn.Linear(4, 4).to(DEVICE), types.SimpleNamespace(last=None)

    def function(batch):
        loss = model(batch["x"]).square().mean()
        if kept.last is not None:
            loss = loss + kept.last.sum()
        kept.last, batch["rest"] = keep(batch["x"]), rest(batch["x"])
        return loss.detach(), batch["x"]

    name = f"buffer{next(_names)}"
    step = adapter.torch.step(function, name=name, state={"model": model}) if adapter else function
    buffer, trace = torch.zeros(6, 4, device=DEVICE), []
    for _ in range(3):
        batch = {"x": view(buffer.copy_(torch.randn(6, 4)))}
        loss, returned = step(batch)
        buffer.add_(1)
        trace.append((loss, kept.last.clone(), batch["rest"].clone()))
        assert torch.equal(returned, batch["x"]) == (adapter is None)
    return trace


@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x.detach()[1:, -1], torch.clone])
def test_an_input_that_the_step_keeps_shows_later_writes_to_the_callers_buffer(adapter, keep):
    torch.testing.assert_close(train_on_one_buffer(keep, adapter), train_on_one_buffer(keep))


@pytest.mark.parametrize("keep", [torch.detach, torch.Tensor.contiguous, lambda x: x[1]])
def test_an_input_with_gaps_is_kept_only_as_a_clone(adapter, keep):
    """The recording sees it without gaps, where `contiguous` makes no copy."""
    options = {"view": lambda buffer: buffer[::2], "rest": torch.clone}
    expected = train_on_one_buffer(torch.clone, **options)
    torch.testing.assert_close(train_on_one_buffer(torch.clone, adapter, **options), expected)
    with pytest.raises(adapter.UsageError, match=r"last:after shares memory with batch\.x"):
        train_on_one_buffer(keep, adapter, **options)


def test_a_batch_of_one_can_be_kept_whatever_its_first_stride(adapter):
    def run(adapter=None):
        strides = itertools.count(1)
        return train_on_one_buffer(lambda x: x[0], adapter, lambda b: b[:: next(strides)][:1])

    torch.testing.assert_close(run(adapter), run())


def test_two_kept_tensors_that_share_memory_go_on_sharing_it(adapter):
    def effect(model, y):
        model.seen["all"], model.seen["row"] = y.detach(), y.detach()[1]
        return y

    job = make(effect, adapter)
    job.step(job.batches[0])
    job.model.seen["all"].fill_(7)
    assert job.model.seen["row"].tolist() == [7] * 4


def test_a_checkpoint_reaches_a_buffer_that_is_rebound(adapter):
    def between(model):
        model.load_state_dict({"mean": torch.ones(4)}, strict=False)

    expected = outcome(make(rebinds_a_buffer), between)
    torch.testing.assert_close(outcome(make(rebinds_a_buffer, adapter), between), expected)


def test_a_state_tensor_that_is_restrided_in_place_is_followed(adapter):
    def transpose(model):
        model.linear.weight.data = model.linear.weight.data.t()

    def twice(model):
        model.seen["count"] = model.seen.get("count", 0) + 1
        if model.seen["count"] == 2:
            transpose(model)

    expected = outcome(make(lambda model, y: y), twice)
    torch.testing.assert_close(outcome(make(lambda model, y: y, adapter), twice), expected)


def appends(model, y):
    model.cache = [*(model.cache or ()), y.detach().sum()]
    return y


def keeps_a_closure(model, y):
    model.cache = lambda: y
    return y


def keeps_a_history(model, y):
    if model.cache is None:
        model.cache = model.linear.bias + 1
    return y + model.cache


def keeps_a_counting_helper(model, y):
    if "count" not in HELPERS:
        calls = []
        HELPERS["count"] = lambda: calls.append(0) or len(calls) > 1000
    return y * (2 if HELPERS["count"]() else 1)


def assigns_data(model, y):
    model.frozen.data = model.frozen.data * 2
    return y


def reads_the_first_batch(model, y):
    if model.cache is None:
        model.cache = y.std().item()
    return y * model.cache


def retains_a_gradient(model, y):
    y.retain_grad()
    model.cache = y
    return y


@functools.cache
def doubled(layer):
    return layer.weight.square()


def caches_a_result_of_the_weights(model, y):
    return y @ doubled(model.linear)


def sets_a_switch(model, y):
    torch.backends.cudnn.benchmark = True
    return y


@pytest.mark.parametrize(
    ("effect", "cause"),
    [
        (appends, r"changes model\.cache.* at every call \(.*effect_cases.py:\d+"),
        (keeps_a_closure, r"effect_cases.py:\d+.* assigns model\.cache a function"),
        (keeps_a_counting_helper, r"assigns effect_cases\.HELPERS\.count a function"),
        (keeps_a_history, r"keeps model\.cache with its history"),
        (assigns_data, r"gives model\.frozen other memory"),
        (reads_the_first_batch, r"effect_cases.py:\d+.* waits for the GPU"),
        (retains_a_gradient, r"assigns model\.cache a tensor that gets a gradient"),
        (caches_a_result_of_the_weights, r"computes from the state in effect_cases\.doubled"),
        (sets_a_switch, "leaves PyTorch's setting 'cudnn_benchmark' changed"),
    ],
)
def test_an_effect_that_cannot_be_repeated_is_refused_and_undone(
    adapter, monkeypatch, effect, cause
):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    job = make(effect, adapter)
    before = {name: tensor.clone() for name, tensor in job.step.tensors().items()}
    with pytest.raises(adapter.UsageError, match=cause):
        job.step(job.batches[0])
    assert job.model.cache is None
    torch.testing.assert_close(job.step.tensors(), before, rtol=0, atol=0)


def test_a_refusal_leaves_what_is_outside_the_state_as_it_was(adapter):
    outside, count = nn.Linear(4, 4).to(DEVICE), torch.zeros(4, device=DEVICE)
    for effect, cause in [
        (lambda model, y: outside(y), r"outside\.weight; add its module to `state`"),
        (lambda model, y: y + count.add_(1), r"changes .*count, of which it gets only a copy"),
    ]:
        job = make(effect, adapter)
        with pytest.raises(adapter.UsageError, match=cause):
            job.step(job.batches[0])
    assert outside.weight.grad is None and not count.any()


@pytest.mark.skipif(torch.__version__ < "2.10", reason="there a pure one may be refused too")
@pytest.mark.parametrize("is_pure", [True, False])
def test_a_tensor_that_is_kept_out_of_sight_is_stored_only_if_it_is_pure(adapter, is_pure):
    hidden = {}

    def hiding(model, y):
        if not hidden:
            hidden["table"] = torch.arange(4, device=DEVICE) + (1 if is_pure else model.frozen[0])
        return y * hidden["table"]

    def effect(model, y):
        return hiding(model, y)

    # Before Python 3.11, code knows only its own name.
    name = getattr(hiding.__code__, "co_qualname", "hiding").replace(".<locals>", "")
    job = make(effect, adapter, vouch=[f"{__name__}.{name}"])
    if not is_pure:
        with pytest.raises(adapter.UsageError, match="may depend on weights or data"):
            job.step(job.batches[0])
        return
    trace = outcome(job)
    torch.testing.assert_close(trace, outcome(make(effect)))


class Notes(dict):
    __getattr__, __setattr__ = dict.get, dict.__setitem__


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_statistic_is_kept_by_a_layer_of_a_sequential(adapter, is_compiled):
    def loads(wrap):
        torch.compiler.reset()
        torch.manual_seed(0)
        layers = nn.Sequential(Net(keeps_statistics)).to(DEVICE).requires_grad_(False)
        step = wrap(torch.compile(layers, backend="eager") if is_compiled else layers, layers)
        return [(step(x), layers[0].seen["peak"]) for x in torch.randn(3, 3, 4).to(DEVICE)]

    def recorded(forward, layers):
        return adapter.torch.step(forward, name=f"effect{next(_names)}", state={"model": layers})

    torch.testing.assert_close(loads(recorded), loads(lambda forward, _: forward))


def test_a_tensor_in_two_places_stays_one_and_an_attribute_may_be_an_item(adapter):
    def effect(model, y):
        model.notes.first = model.notes.second = y.detach() * 2
        return y

    plain, recorded = make(effect), make(effect, adapter)
    for job in plain, recorded:
        job.model.notes = Notes()
        outcome(job)
    assert recorded.model.notes.first is recorded.model.notes.second
    torch.testing.assert_close(recorded.model.notes, plain.model.notes)


@pytest.mark.parametrize("key", [id, lambda parameter: parameter], ids=["id", "itself"])
def test_a_dict_may_keep_a_tensor_for_each_parameter(adapter, key):
    def effect(model, y):
        for parameter in model.linear.parameters():
            model.means[key(parameter)] = (model.means[key(parameter)] + parameter.detach()) / 2
        return y

    def means(job):
        parameters = job.model.linear.parameters()
        job.model.means = means = {}
        means.update({key(one): torch.zeros_like(one) for one in parameters})
        outcome(job)
        return list(means.values())

    name = f"effect{next(_names)}"
    expected = means(make(effect))
    torch.testing.assert_close(means(make(effect, adapter, name=name)), expected)
    torch.testing.assert_close(means(make(effect, adapter, name=name, on_miss="error")), expected)
