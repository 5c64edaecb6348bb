"""What a step gets of its arguments and leaves in them, on a GPU and on the simulated one.

Each case needs the fixture `adapter`.
"""

import abc
import collections
import dataclasses
import enum
import gc
import os
import types

import pytest
import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def run_steps(adapter, request, use, wrap):
    """`use` is given the model and an argument, which `wrap` makes from a batch and its index.
    Returns each result, and what each argument held afterwards."""
    gc.collect()
    torch.manual_seed(0)
    model, trace = nn.Linear(4, 4).to(DEVICE), []

    def step(given):
        return use(model, given)

    if adapter:
        step = adapter.torch.step(step, name=request.node.originalname, state={"model": model})
    for index, x in enumerate(torch.randn(4, 3, 4).to(DEVICE)):
        given = wrap(x, index)
        result = step(given)
        held = dict(vars(given)) if dataclasses.is_dataclass(given) else given
        trace.append((vars(result) if dataclasses.is_dataclass(result) else result, held))
    return trace


def check(adapter, request, use, wrap):
    expected = run_steps(None, request, use, wrap)
    torch.testing.assert_close(run_steps(adapter, request, use, wrap), expected)


@dataclasses.dataclass
class Halved:
    x: torch.Tensor
    mean: torch.Tensor = dataclasses.field(init=False)
    scale = 1.0

    def __post_init__(self):
        self.x = self.x / 2
        self.mean = self.x.mean()


class Batch(dict):
    scale = 1.0


def pops_and_assigns(model, given):
    given["y"] = model(given.pop("x")).detach()
    given["inner"]["list"].append(given["y"].sum())
    given["moved"] = given.pop("count")
    return given["y"] * 2


def replaces_a_field(model, given):
    given.x = model(given.x).detach()
    del given.mean


@pytest.mark.parametrize(
    ("use", "wrap"),
    [
        (pops_and_assigns, lambda x, _: {"x": x, "count": 3, "inner": {"list": [x + 1]}}),
        (replaces_a_field, lambda x, _: Halved(x)),
    ],
)
def test_what_it_changes_in_an_argument_is_changed_in_the_callers(adapter, request, use, wrap):
    check(adapter, request, use, wrap)


def test_a_state_that_is_carried_in_an_argument_reaches_the_next_call(adapter, request):
    memory = {}

    def use(model, given):
        given[1]["h"] = model(given[0] + given[1]["h"]).detach()
        return given[1]["h"].sum()

    def wrap(x, index):
        memory["h"] = memory["h"] if index else torch.zeros_like(x)
        return x, memory

    plain, wrapped = (run_steps(one, request, use, wrap) for one in (None, adapter))
    torch.testing.assert_close([one[0] for one in wrapped], [one[0] for one in plain])


def test_a_dataclass_is_not_initialised_again(adapter, request):
    def use(model, given):
        return Halved(model(given.x).detach() + given.mean)

    check(adapter, request, use, lambda x, _: Halved(x))


@pytest.mark.parametrize("name", ["scale", "scale_", "__scale__"])
@pytest.mark.parametrize("holder", [Halved, lambda x: Batch(x=x), torch.clone])
def test_an_arguments_attribute_is_given_and_keyed(adapter, request, holder, name):
    def use(model, given):
        x = given if torch.is_tensor(given) else given["x"] if type(given) is Batch else given.x
        return model(x).detach() * getattr(given, name, 1.0)

    def wrap(x, index):
        given = holder(x)
        setattr(given, name, 2.0 + index // 2)
        return given

    check(adapter, request, use, wrap)


@pytest.mark.parametrize("holder", [lambda y: Batch(y=y), torch.clone])
def test_a_results_attribute_is_given_back(adapter, request, holder):
    def use(model, x):
        result = holder(model(x).detach())
        result.scale = 3.0
        return result

    trace = run_steps(adapter, request, use, lambda x, _: x)
    assert [result.scale for result, _ in trace] == [3.0] * 4


def test_an_attribute_that_is_not_read_may_be_anything(adapter, request):
    check(adapter, request, lambda model, x: model(x).detach(), with_weights)


def test_an_attribute_of_an_enumeration_that_is_given_is_keyed(adapter, request):
    task = enum.Enum("Task", ["ONLY"]).ONLY

    def wrap(x, index):
        task.weight = 2.0 + index // 2
        return x, task

    def use(model, given):
        return model(given[0]).detach() * given[1].weight

    plain, wrapped = (run_steps(one, request, use, wrap) for one in (None, adapter))
    torch.testing.assert_close([one[0] for one in wrapped], [one[0] for one in plain])


def test_a_step_that_asks_a_question_can_take_a_dict(adapter, request):
    def use(model, given):
        return model(given["x"]).detach() * os.path.exists("/")

    check(adapter, request, use, lambda x, _: {"x": x})


SHARED = {}


class Named(dict):
    def __init__(self, name, value):
        super().__init__({name: value})


def with_weights(x, _):
    x.weights = [1.0, 2.0]
    return x


def asks_for_the_class(model, x):
    return model(x) * (2 if isinstance(x.weights, list) else 1)


def marks(model, given):
    given.was_seen = True


def hangs_a_tensor_on_its_result(model, x):
    result = model(x).detach()
    result.peak = result.max()
    return result


def keeps_a_marked_tensor(model, x):
    result = model(x).detach()
    result.scale = 2.0
    model.last = result


def changes_what_it_also_names(model, given):
    given["x"] = model(given["x"]).detach()
    return SHARED["x"] + 1


@pytest.mark.parametrize(
    ("use", "wrap", "cause"),
    [
        (lambda model, x: model(x) * x.weights[0], with_weights, r"uses given\.weights; pass"),
        (asks_for_the_class, with_weights, r"uses given\.weights; pass"),
        (marks, lambda x, _: x, r"assigns given\.was_seen, and gets only a copy"),
        (marks, lambda x, _: Batch(x=x), r"assigns given\.was_seen, and gets only a copy"),
        (hangs_a_tensor_on_its_result, lambda x, _: x, "output has the attribute peak"),
        (keeps_a_marked_tensor, lambda x, _: x, "a tensor with the attribute scale"),
        (
            lambda model, x: Named("y", model(x)),
            lambda x, _: x,
            "output is a Named, which can't be made again",
        ),
        (
            changes_what_it_also_names,
            lambda x, _: SHARED.update(x=x) or SHARED,
            "changes given, .* also has it under another name",
        ),
    ],
)
def test_what_a_copy_would_lose_is_refused(adapter, request, use, wrap, cause):
    with pytest.raises(adapter.UsageError, match=cause):
        run_steps(adapter, request, use, wrap)


def made_by(make):
    """Such a class has the name of one of Python's modules for its own."""
    return lambda name, fields: make(name, (collections.namedtuple("Base", fields),))


@pytest.mark.parametrize(
    "make",
    [
        dataclasses.make_dataclass,
        collections.namedtuple,
        made_by(types.new_class),
        made_by(lambda *given: abc.ABCMeta(*given, {})),
        made_by(lambda *given: type(*given, {"__module__": "builtins"})),
    ],
)
def test_two_classes_of_one_name_are_told_apart_by_what_is_read_of_them(adapter, request, make):
    kinds = [make("Batch", ["x"]) for _ in range(2)]
    kinds[0].scale, kinds[1].scale = 1.0, 2.0
    check(adapter, request, lambda model, b: model(b.x) * b.scale, lambda x, n: kinds[n % 2](x))
