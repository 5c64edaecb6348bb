"""Objects, functions and pytree's classes as arguments and results, on a GPU and on the simulated
one. Each case needs the fixture `adapter`.
"""

import collections
import dataclasses
import decimal
import enum
import functools
import gc
import itertools
import threading
import types

import pytest
import torch
from torch import nn
from torch.nn.attention import flex_attention as flex
from torch.utils import _pytree as pytree

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_numbers = itertools.count()


class Layer(nn.Linear):
    def __init__(self, use):
        super().__init__(4, 4)
        self.use = use

    def forward(self, given):
        return self.use(super().forward, given)


@pytest.fixture(params=["step", "block"])
def way(request):
    return request.param


@pytest.fixture
def calls(adapter, way):
    """Makes a function that calls `use(layer, argument)`: recorded, or else plainly."""
    name = f"trees{next(_numbers)}"

    def make(use, is_recorded=True, **options):
        gc.collect()
        torch.manual_seed(0)
        layer = Layer(use).to(DEVICE)
        if not is_recorded:
            return layer
        if way == "block":
            return adapter.torch.block(layer, name=name, **options)
        return adapter.torch.step(layer.forward, name=name, state={"layer": layer}, **options)

    return make


def batches(count=4):
    return list(torch.randn(count, 3, 4, generator=torch.Generator().manual_seed(1)).to(DEVICE))


def check(calls, use, wrap, look=lambda result: result, most=4):
    """Holds the recorded calls' results, as `look` shows them, against the plain ones'. All but the
    first `most` calls must be served by what those recorded, in a new step or block too."""

    def run(count, **options):
        call = calls(use, **options)
        shown = [look(call(wrap(x, index))) for index, x in enumerate(batches()[:count])]
        # A result's history would keep its block, and the next would take another's place.
        return pytree.tree_map_only(torch.Tensor, torch.detach, shown)

    expected = run(4, is_recorded=False)
    assert_same(run(most), expected[:most])
    assert_same(run(4, on_miss="error"), expected)


def assert_same(result, wanted):
    (values, shape), (others, other_shape) = map(pytree.tree_flatten, (result, wanted))
    assert shape == other_shape
    for value, other in zip(values, others, strict=True):
        if torch.is_tensor(other):
            torch.testing.assert_close(value, other)
        else:
            assert value == other


class Scaled:
    """Its constructor works on its tensor, so its own pytree functions would halve that again."""

    def __init__(self, x, scale):
        self.x, self.scale = x / 2, scale


class Slotted:
    __slots__ = ("scale", "unset", "x")

    def __init__(self, x, scale):
        self.x, self.scale = x, scale


class Keyed(dict):
    def __init__(self, x, scale):
        super().__init__(x=x)
        self.x, self.scale = x, scale


@dataclasses.dataclass
class Record:
    x: torch.Tensor
    scale: float


class Bound(functools.partial):
    """It keeps its contents in C."""

    x = property(lambda self: self.args[0])
    scale = property(lambda self: self.keywords["other"])


def bound(x, scale):
    return Bound(torch.mul, x, other=scale)


class Setting:
    def __init__(self, scale):
        self.scale = scale

    def __eq__(self, other):
        return self.scale == other.scale

    def __hash__(self):
        return hash(self.scale)


for kind, make in [(Scaled, Scaled), (Keyed, Keyed), (Bound, bound)]:
    pytree.register_pytree_node(
        kind, lambda one: ([one.x], one.scale), lambda xs, scale, make=make: make(*xs, scale)
    )
pytree.register_dataclass(Record)
pytree.register_constant(Setting)

HOLDERS = [Scaled, Slotted, Keyed, Record, bound, lambda x, s: types.SimpleNamespace(x=x, scale=s)]


@pytest.mark.parametrize("holder", HOLDERS)
def test_an_objects_tensors_are_inputs_and_the_rest_is_in_the_key(calls, holder):
    check(
        calls,
        lambda layer, given: holder(layer(given.x) * given.scale, given.scale + 1),
        lambda x, index: holder(x, 2.0 + index % 2),
        lambda result: (type(result), result.x, result.scale),
        most=2,
    )


def test_a_registered_constant_counts_by_its_value(calls):
    check(
        calls,
        lambda layer, given: (layer(given[0]) * given[1].scale, Setting(given[1].scale + 1)),
        lambda x, index: (x, Setting(2.0 + index % 2)),
        most=2,
    )


def test_pytrees_own_containers_keep_their_settings(calls):
    def use(layer, given):
        queue, table, top = given
        y = layer(queue[0] + table["x"]) * queue.maxlen + top.values[:, None]
        return collections.deque([y], 5), collections.defaultdict(table.default_factory), y.max(0)

    def wrap(x, index):
        queue = collections.deque([x, x + 1], 2 + index % 2)
        return queue, collections.defaultdict([list, int][index % 2], x=-x), x.max(1)

    check(calls, use, wrap, most=2)


class Task(enum.Enum):
    FIRST = 1


def test_a_result_may_hold_any_constant_or_named_thing(calls):
    def use(layer, x):
        named = Task.FIRST, Scaled, torch.relu, nn.functional.gelu, torch.channels_last
        return layer(x), x.dtype, x.device, torch.device("meta"), b"\0", 1j, *named

    check(calls, use, lambda x, _: x, most=1)


def shifted(shift, scale):
    def apply(y, weight=shift * 2, *, bias=shift + 1):
        return (y + shift) * scale * weight + bias

    return apply


def chained(*functions):
    return lambda y: functools.reduce(lambda one, function: function(one), functions, y)


class Shifter:
    def __init__(self, shift):
        self.shift = shift

    def __call__(self, y):
        return y + self.shift


@pytest.mark.parametrize(
    "make",
    [
        shifted,
        lambda x, scale: chained(shifted(x, scale), torch.tanh, shifted(-x, 1.0)),
        lambda x, scale: functools.partial(torch.add, x, alpha=scale),
        lambda x, scale: functools.partial(shifted(x, scale), bias=x * 3),
        lambda x, scale: Shifter(x * scale),
        lambda x, scale: Shifter(x * scale).__call__,
    ],
)
def test_what_a_function_has_captured_is_input_or_in_the_key(calls, make):
    check(
        calls,
        lambda layer, given: given[1](layer(given[0])),
        lambda x, index: (x, make(x + index, 2.0 + index % 2)),
        most=2,
    )


@pytest.mark.parametrize(
    "functions",
    [
        (lambda y: y + 1, lambda y: y - 1),
        (torch.relu, torch.tanh),
        (nn.functional.relu, nn.functional.silu),
        (nn.LeakyReLU(0.1), nn.LeakyReLU(0.2)),
    ],
)
def test_a_function_counts_by_its_code(calls, functions):
    check(
        calls,
        lambda layer, given: given[1](layer(given[0])),
        lambda x, index: (x, functions[index % 2]),
        most=2,
    )


GAIN = 1.0


def test_a_functions_globals_are_in_the_key(calls, monkeypatch):
    def wrap(x, index):
        monkeypatch.setitem(globals(), "GAIN", 2.0 + index % 2)
        return x, lambda y: y * GAIN + x

    check(calls, lambda layer, given: given[1](layer(given[0])), wrap, most=2)


class Trainer:
    def __init__(self):
        self.lock, self.count, self.gain, self.table = threading.Lock(), 0, 1.0, batches()[0]

    def finisher(self, x):
        return lambda y: y * self.gain + x + self.table


def test_of_a_captured_object_only_what_is_read_counts(calls):
    trainer = Trainer()

    def wrap(x, index):
        trainer.count, trainer.gain = trainer.count + 1, 2.0 + index % 2
        trainer.table.fill_(index)
        return x, trainer.finisher(x)

    check(calls, lambda layer, given: given[1](layer(given[0])), wrap, most=2)


class Mode:
    gain = 1.0


TRAINING, TESTING = Mode(), Mode()


def test_an_object_with_no_tensor_is_the_callers_own(calls):
    def use(layer, given):
        return layer(given[0]) * (2 if given[1] is TRAINING else 3), given[1]

    check(calls, use, lambda x, index: (x, [TRAINING, TESTING][index % 2]), most=2)


@pytest.mark.parametrize("make", [Shifter, lambda x: shifted(x, 1.0)])
def test_one_object_in_two_places_is_one_copy(calls, make):
    def use(layer, given):
        x, first, second = given
        return first(second(layer(x))) * (2 if first is second else 3)

    def wrap(x, index):
        first = make(x)
        return x, first, make(-x) if index % 2 else first

    check(calls, use, wrap, most=2)


def test_a_change_is_noticed_in_each_of_two_objects_that_were_alike(calls):
    modes, x = [Mode(), Mode()], batches()[0]
    recorded = calls(lambda layer, given: layer(given[0]) * given[1].gain)
    first, _ = (recorded((x, mode)) for mode in modes)
    modes[0].gain = 2.0
    torch.testing.assert_close(recorded((x, modes[0])), first * 2)


def test_a_local_class_counts_by_its_members(calls):
    class Local(Shifter):
        def __call__(self, y):
            return y * self.gain + self.shift

    def wrap(x, index):
        Local.gain = 2.0 + index % 2
        return Local(x)

    check(
        calls,
        lambda layer, given: type(given)(given(layer(given.shift))),
        wrap,
        lambda result: (type(result), result.shift),
        most=2,
    )


def test_a_function_can_be_returned(calls):
    def use(layer, given):
        return shifted(layer(given[0]), 3.0), given[1]

    def look(functions):
        return [function(batches()[0]) for function in functions]

    check(calls, use, lambda x, _: (x, chained(lambda y: y + x)), look, most=1)


def document_mask(index):
    documents = torch.arange(128, device=DEVICE) // (2 + 5 * index)

    def same_document(batch, head, query, key):
        return documents[query] == documents[key]

    both = flex.and_masks(same_document, lambda batch, head, query, key: query >= key)
    return flex.create_block_mask(both, None, None, 128, 128, device=DEVICE)


def test_each_batch_may_bring_its_own_block_mask(calls, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    backend = "inductor" if DEVICE == "cuda" else "aot_eager"

    def attend(q, mask):
        if q.is_cuda:
            return flex.flex_attention(q, q * 2, q + 1, block_mask=mask)
        # The CPU has no backward pass for flex_attention.
        at = torch.arange(128)
        dense = mask.mask_mod(at[0], at[0], at[:, None], at)
        return nn.functional.scaled_dot_product_attention(q, q * 2, q + 1, dense)

    attend = torch.compile(attend, backend=backend)
    tokens = torch.randn(1, 2, 128, 8, 4).to(DEVICE)

    def use(layer, given):
        return attend(layer(given[0]).flatten(-2), given[1])

    # Once for each pass at most, and never for another batch or another copy.
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        check(calls, use, lambda _, index: (tokens, document_mask(index)), most=1)


def test_a_block_mask_can_be_returned(calls):
    def look(result):
        at = torch.arange(128, device=DEVICE)
        return result[0], result[1].to_dense(), result[1].mask_mod(at[0], at[0], at[:, None], at)

    def use(layer, given):
        return layer(given[0]), given[1]

    check(calls, use, lambda x, index: (x, document_mask(index)), look, most=1)


@pytest.mark.parametrize("way", ["step"])
def test_what_a_step_changes_in_an_object_is_changed_in_the_callers(calls):
    def use(layer, given):
        holder, queue = given
        holder.unset = holder.x = layer(holder.x).detach()
        del holder.scale
        queue.append(holder.x + 1)

    states = []
    for is_recorded in (False, True):
        call = calls(use, is_recorded)
        for x in batches():
            holder, queue = Slotted(x, 1.0), collections.deque([x, -x], 2)
            call((holder, queue))
        states.append((holder.x, holder.unset, hasattr(holder, "scale"), queue))
    assert_same(states[1], states[0])


def counter(x):
    count = 0

    def counted():
        nonlocal count
        count += 1
        return x

    return counted


def cyclic(x, _):
    holder = Shifter(x)
    holder.itself = holder
    return holder


KEPT = Shifter(None)


def keeps(x, _):
    KEPT.shift = x
    return KEPT


def makes_two_lambdas(layer, x):
    return lambda: layer, lambda: x


@pytest.mark.parametrize(
    ("use", "wrap", "cause"),
    [
        (lambda layer, f: layer(f()), lambda x, _: counter(x), r"assigns given\.count|changes a"),
        (lambda layer, given: layer(given.shift), cyclic, "given holds something that refers to"),
        (lambda layer, x: (layer(x), TRAINING), lambda x, _: x, "output.1 is a Mode that was"),
        (lambda layer, one: layer(one.shift) * (one is KEPT), keeps, "only a copy of given, and"),
        (lambda layer, given: None, lambda x, _: {Mode(): x}, "given has a Mode for a key"),
        (lambda layer, given: None, lambda x, _: [decimal.Decimal(1)], "given.0 is a Decimal; a"),
        (makes_two_lambdas, lambda x, _: x, "output.0 is a function, which a later process"),
    ],
)
def test_what_cannot_be_copied_or_made_again_is_refused(adapter, calls, use, wrap, cause):
    with pytest.raises(adapter.UsageError, match=cause):
        calls(use)(wrap(batches()[0], 0))


def test_an_argument_that_is_given_its_first_tensor_is_refused(adapter):
    def keep(x, carry):
        carry.hidden = x * 2 if carry.hidden is None else x + carry.hidden

    carry, state = types.SimpleNamespace(hidden=None), {"layer": Layer(None).to(DEVICE)}
    with pytest.raises(adapter.UsageError, match=r"puts a tensor at carry\.hidden"):
        adapter.torch.step(keep, name="first", state=state)(batches()[0], carry)
    assert carry.hidden is None


def test_a_captured_buffer_that_the_step_changes_is_refused(adapter):
    norm = nn.BatchNorm1d(4).to(DEVICE)
    count = norm.num_batches_tracked
    step = adapter.torch.step(lambda x, f: f(norm(x)), name="captured", state={"norm": norm})
    with pytest.raises(adapter.UsageError, match=r"changes f\.count, of which it gets only a"):
        step(batches()[0], lambda y: y * count)


def test_a_captured_parameter_is_trained(adapter):
    def train(is_recorded):
        scale = nn.Parameter(torch.ones(4, device=DEVICE))

        def step(finish):
            (gradient,) = torch.autograd.grad(finish().square().sum(), scale)
            scale.detach().sub_(gradient, alpha=0.01)

        if is_recorded:
            step = adapter.torch.step(step, name="parameter", state={"scale": scale})
        for x in batches():
            step(lambda x=x: x * scale)
        return scale

    torch.testing.assert_close(train(True), train(False))


def tokenize(texts):
    tokenizers = pytest.importorskip("tokenizers")
    transformers = pytest.importorskip("transformers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    return tokenizer(texts, return_tensors="pt").to(DEVICE)


TEXTS = ["a b c a", "c c b a", "b a a c", "c a b b"]


def test_a_tokenizers_batch_comes_back_with_its_encodings(calls):
    def use(layer, batch):
        return layer(batch.input_ids.float() * batch["attention_mask"]), batch

    def look(result):
        return result[0], type(result[1]), dict(result[1]), result[1].tokens(0)

    check(calls, use, lambda _, index: tokenize([TEXTS[index], TEXTS[index - 1]]), look, most=1)


def test_a_call_that_reads_a_batchs_encodings_is_refused(adapter, calls):
    with pytest.raises(adapter.UsageError, match=r"uses given\._encodings; pass"):
        calls(lambda layer, batch: layer(batch.input_ids.float()) * batch.is_fast)(tokenize(TEXTS))


def test_a_processors_batch_is_taken_and_returned(calls):
    kind = pytest.importorskip("transformers").BatchFeature
    check(
        calls,
        lambda layer, batch: kind({"y": layer(batch.pixels)}, skip_tensor_conversion=["y"]),
        lambda x, _: kind({"pixels": x}, skip_tensor_conversion=["names"]),
        lambda result: (type(result), result.y, result.skip_tensor_conversion),
        most=1,
    )


def test_a_models_output_comes_back_with_its_cache(calls):
    transformers = pytest.importorskip("transformers")
    kind = transformers.modeling_outputs.CausalLMOutputWithPast

    def output(x):
        cache = transformers.DynamicCache()
        for layer in range(2):
            cache.layers.append(transformers.DynamicLayer())
            vars(cache.layers[-1]).update(keys=x + layer, values=-x, is_initialized=True)
            vars(cache.layers[-1]).update(dtype=x.dtype, device=x.device)
        return kind(logits=x * 2, past_key_values=cache)

    def use(layer, given):
        cache = given.past_key_values
        return output(layer(given.logits + cache.layers[1].keys) * cache.get_seq_length())

    def look(result):
        cache = result.past_key_values
        layers = [vars(one) for one in cache.layers]
        return type(result), list(result), result.loss, result[0], cache.get_seq_length(), layers

    check(calls, use, lambda x, _: output(x), look, most=1)


def test_a_step_takes_a_batch_and_returns_all_that_a_llama_does(adapter):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=3, num_hidden_layers=2, use_cache=True, **sizes)

    def train(**options):
        gc.collect()
        torch.manual_seed(0)
        model, trace = transformers.LlamaForCausalLM(config).to(DEVICE), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(batch):
            optimizer.zero_grad()
            output = model(**batch, labels=batch.input_ids)
            output.loss.backward()
            optimizer.step()
            return output

        if options:
            state = {"model": model, "optimizer": optimizer}
            step = adapter.torch.step(step, name="llama", state=state, **options)
        for index in range(3):
            output = step(tokenize(TEXTS[index : index + 2]))
            cache = output.past_key_values
            trace.append([type(output), output.loss, output.logits, type(cache), [*cache]])
        return pytree.tree_map_only(torch.Tensor, torch.detach, trace)

    expected = train()
    for on_miss in ("record", "error"):
        assert_same(train(on_miss=on_miss), expected)
