"""Each operator on random data, at sizes that end inside a vector, a warp, a block and a tile."""

import numpy as np
import reference
from trial import rounded

EPSILON = 1e-5


def ceil_div(a, b):
    return -(-a // b)


def i32(*values):
    return [f"i32 {value}" for value in values]


def f32(*values):
    return [f"f32 {value!r}" for value in values]


def flag(value):
    return f"bool {str(bool(value)).lower()}"


def gradient_of(trial, shape, accumulate):
    """A parameter's gradient, and what it adds to."""
    tensor = trial.random("f32", *shape) if accumulate else trial.blank("f32", *shape)
    return tensor, tensor.value if accumulate else 0


def try_embedding(trial, vocabulary, width, type, batch, sequence, grid, accumulate, placed=True):
    rows, parameters = batch * sequence, f"<{vocabulary}, {width}, {type}>"
    ids = trial.given("i32", trial.generator.integers(vocabulary, size=rows))
    tokens, dtokens = (trial.random("f32", vocabulary, width) for _ in range(2))
    positions = trial.random("f32", sequence, width) if placed else None
    dpositions, before = gradient_of(trial, (sequence, width), accumulate) if placed else (None, 0)
    x, dx, sizes = trial.blank(type, rows, width), trial.random(type, rows, width), (rows, sequence)
    arguments = ids, tokens, positions, x, *i32(*sizes)
    trial.launch("embedding", f"embedding{parameters}", *arguments, grid=ceil_div(grid, 8))
    arguments = dx, ids, dtokens, dpositions, *i32(*sizes), flag(accumulate)
    trial.launch("embedding", f"embedding_backward{parameters}", *arguments, grid=grid)
    table = positions.value if placed else np.zeros((1, width))
    x.expect(reference.embedding(ids.value, tokens.value, table))
    gradients = reference.embedding_backward(dx.value, ids.value, vocabulary, sequence)
    dtokens.expect(dtokens.value + gradients[0])
    if placed:
        dpositions.expect(before + gradients[1])


def embedding(trial):
    try_embedding(trial, 301, 768, "f32", 3, 101, 303, False)
    try_embedding(trial, 3, 1032, "bf16", 7, 111, 10, True)
    try_embedding(trial, 3, 1032, "bf16", 1, 1, 2, False)
    # From 128 rows of a token on, that many blocks share its columns. The second has more strips.
    try_embedding(trial, 5, 136, "f32", 5, 128, 640, False, placed=False)
    try_embedding(trial, 1, 16392, "bf16", 1, 128, 7, False, placed=False)

    ids, table = trial.given("i32", [-1, 2, 3]), trial.random("f32", 3, 1032)
    x, dx, dtokens = (trial.random(type, 3, 1032) for type in ("bf16", "bf16", "f32"))
    trial.launch("embedding", "embedding<3, 1032, bf16>", ids, table, table, x, *i32(3, 3), grid=1)
    arguments = dx, ids, dtokens, trial.scratch(3, 1032), *i32(3, 3), flag(False)
    trial.launch("embedding", "embedding_backward<3, 1032, bf16>", *arguments, grid=3)
    x.expect((table.value[2] + table.value[1]) * [[np.nan], [1], [np.nan]])
    dtokens.expect(dtokens.value + dx.value[1] * [[0], [0], [1]])

    ids, table = trial.given("i32", [2, 0, 2]), trial.random("bf16", 3, 136)
    x, entry = trial.blank("f32", 3, 136), "embedding<3, 136, f32, bf16>"
    trial.launch("embedding", entry, ids, table, None, x, *i32(3, 3), grid=1)
    x.expect(table.value[ids.value], 0)


def try_norm(trial, name, width, type, rows, parts, accumulate, fused=True, in_place=False):
    centered, shape, parameters = name == "layer_norm", (rows, width), f"<{width}, {type}>"
    # A large mean tells a true variance from a difference of squares.
    x = trial.random(type, *shape, mean=50 if type == "f32" and centered else 1)
    weight, bias = trial.random("f32", width), trial.random("f32", width)
    y, statistics, dy = (
        trial.blank("bf16", *shape),
        trial.blank("f32", rows, 2),
        trial.random("bf16", *shape),
    )
    branch = total = dsum = dbranch = dbranch_bias = None
    if fused:
        branch, dsum = trial.random("bf16", *shape), trial.random(type, *shape)
        total, dbranch = x if in_place else trial.blank(type, *shape), trial.blank("bf16", *shape)
        dbranch_bias = gradient_of(trial, [width], accumulate)
    dx, partials = dsum if in_place else trial.blank(type, *shape), trial.scratch(3, parts, width)
    dweight = gradient_of(trial, [width], accumulate)
    dbias = gradient_of(trial, [width], accumulate) if centered else None

    arguments = x, branch, total, weight, *[bias] * centered, y, statistics, *i32(rows)
    trial.launch(name, name + parameters, *arguments, *f32(EPSILON), grid=ceil_div(rows, 8))
    arguments = dy, total or x, weight, statistics, dsum, dx, dbranch, partials, *i32(rows)
    trial.launch(name, f"{name}_backward{parameters}", *arguments, grid=parts)
    outputs = [pair and pair[0] for pair in (dweight, *[dbias] * centered, dbranch_bias)]
    arguments = partials, *outputs, *i32(parts), flag(accumulate)
    trial.launch(name, f"{name}_gradients<{width}>", *arguments, grid=ceil_div(width, 32))

    summed = rounded(x.value + branch.value, type) if fused else x.value
    y.expect(reference.norm(summed, weight.value, bias.value * centered, EPSILON, centered), 1e-4)
    statistics.expect(np.hstack(reference.statistics(summed, EPSILON, centered)), 3e-6)
    gradients = reference.norm_backward(dy.value, summed, weight.value, EPSILON, centered)
    stream = gradients[0] + (dsum.value if fused else 0)
    dx.expect(stream, 1e-4)
    if fused:
        total.expect(summed, 0)
        dbranch.expect(stream, 1e-4)
    for pair, values in zip(
        (dweight, dbias, dbranch_bias), (*gradients[1:], stream.sum(0)), strict=True
    ):
        if pair:
            pair[0].expect(pair[1] + values, 1e-4)


def try_norms(trial, name):
    try_norm(trial, name, 768, "f32", 77, 3, False)
    try_norm(trial, name, 768, "f32", 1, 35, True)
    try_norm(trial, name, 8, "bf16", 13, 1, True)
    try_norm(trial, name, 1608, "bf16", 19, 2, False, in_place=True)


def layer_norm(trial):
    try_norms(trial, "layer_norm")


def rms_norm(trial):
    try_norms(trial, "rms_norm")
    try_norm(trial, "rms_norm", 8192, "f32", 3, 2, False)


def residual(trial):
    for type in ("f32", "bf16"):
        for count, grid in ((1, 1), (2048, 1), (10_007, 2)):
            x, branch = trial.random(type, count), trial.random("bf16", count)
            total, dbranch, size = (
                trial.blank(type, count),
                trial.blank("bf16", count),
                f"i64 {count}",
            )
            trial.launch("residual", f"residual_add<{type}>", x, branch, total, size, grid=grid)
            trial.launch("residual", f"residual_add_backward<{type}>", x, dbranch, size, grid=grid)
            total.expect(x.value + branch.value)
            dbranch.expect(rounded(x.value, "bf16"), 0)


def sum_partials(trial, partials, expected, accumulate):
    parts, width = partials.value.shape
    dbias, before = gradient_of(trial, [width], accumulate)
    arguments = partials, dbias, *i32(parts), flag(accumulate)
    trial.launch("bias", f"sum_partials<{width}>", *arguments, grid=ceil_div(width, 32))
    dbias.expect(before + expected)


def try_gelu_backward(trial, rows, width, parts, with_bias=True):
    x, dy = trial.random("bf16", rows, width, deviation=3), trial.random("bf16", rows, width)
    partials = trial.scratch(parts, width) if with_bias else None
    arguments, grid = (dy, x, dy, partials, *i32(rows)), (ceil_div(width, 256), parts)
    trial.launch("gelu", f"gelu_backward<{width}>", *arguments, grid=grid)
    dy.expect(reference.gelu_backward(dy.value, x.value))
    if with_bias:
        sum_partials(trial, partials, dy.expected.sum(0), False)


def gelu(trial):
    extremes = trial.given("bf16", [-1e4, -20, 0, 20, 1e4])
    for x in (extremes, trial.random("bf16", 10_007, deviation=3)):
        y = trial.blank("bf16", x.value.size)
        trial.launch("gelu", "gelu", x, y, f"i64 {x.value.size}", grid=2)
        y.expect(reference.gelu(x.value), 0, floor=1e-6)
    try_gelu_backward(trial, 131, 776, 3)
    try_gelu_backward(trial, 1, 8, 2)


def bias(trial):
    for rows, width, parts in ((1, 8, 1), (333, 776, 5), (90, 776, 70)):
        dy, partials = trial.random("bf16", rows, width), trial.scratch(parts, width)
        grid = ceil_div(width, 256), parts
        trial.launch("bias", f"bias_backward<{width}>", dy, partials, *i32(rows), grid=grid)
        sum_partials(trial, partials, dy.value.sum(0), parts == 5)


def swiglu(trial):
    for rows, width in ((1, 8), (37, 344)):
        x, dy = trial.random("bf16", rows, 2, width, deviation=4), trial.random("bf16", rows, width)
        y, dx = trial.blank("bf16", rows, width), trial.blank("bf16", rows, 2, width)
        trial.launch("swiglu", f"swiglu<{width}>", x, y, *i32(rows), grid=2)
        trial.launch("swiglu", f"swiglu_backward<{width}>", dy, x, dx, *i32(rows), grid=7)
        y.expect(reference.swiglu(x.value))
        dx.expect(reference.swiglu_backward(dy.value, x.value))


def rotary(trial):
    for batch, sequence, heads, size, grid, *more in (
        (2, 37, 19, 80, 74),
        (1, 1031, 1, 16, 5),
        (1, 1031, 1, 32, 5, 1, 32),
        (2, 99, 6, 64, 7, 2, 8, 30, 200),
    ):
        key_heads, *stretching = more or [heads]
        frequencies = reference.frequencies(size, 1e4, *stretching)
        parameters = ", ".join(map(str, (heads, size, *more)))
        for name, direction in (("rotary", 1), ("rotary_backward", -1)):
            qkv = trial.random("bf16", batch, sequence, heads + 2 * key_heads, size)
            arguments = qkv, *i32(batch * sequence, sequence), *f32(1e4)
            trial.launch("rotary", f"{name}<{parameters}>", *arguments, grid=grid, block=128)
            qkv.expect(reference.rotary(qkv.value, key_heads, direction * frequencies), 2e-3)


def find_reaches(trial, batch, sequence, offsets, window):
    given = trial.given("i32", offsets) if offsets else None
    reaches = trial.given("i32", np.full((batch, sequence, 2), -1))
    arguments = given, reaches, *i32(batch * sequence, sequence, len(offsets), window)
    trial.launch("masked_attention", "attention_reaches", *arguments, grid=2, block=128)
    reaches.expect(reference.reaches(reference.attention_mask(batch, sequence, offsets, window)), 0)
    return reaches


def try_attention(trial, batch, sequence, heads, size, rows, deviation=1, key_heads=None, masks=()):
    """`masks` are the documents' offsets and the window."""
    parameters = ", ".join(map(str, filter(None, (heads, size, rows, key_heads))))
    key_heads, mask = key_heads or heads, reference.attention_mask(batch, sequence, *masks)
    source = "masked_attention" if masks else "attention"
    shape, per_query = (batch, sequence, heads, size), (batch, heads, sequence)
    qkv = trial.random("bf16", batch, sequence, heads + 2 * key_heads, size, deviation=deviation)
    inputs = (qkv, find_reaches(trial, batch, sequence, *masks)) if masks else (qkv,)
    outputs = reference.attention(qkv.value, key_heads, mask)
    y, log_sums = trial.blank("bf16", *shape), trial.blank("f32", *per_query)
    # The backward starts from the reference's results, so that its errors are its own.
    kept_y, kept_sums = trial.given("bf16", outputs[0]), trial.given("f32", outputs[1])
    dy, dqkv = trial.random("bf16", *shape), trial.blank("bf16", *qkv.value.shape)
    deltas = trial.scratch(*per_query)
    for name, block_heads, *tensors in (
        ("", heads, *inputs, y, log_sums),
        ("_backward_q", heads, dy, *inputs, kept_y, kept_sums, deltas, dqkv),
        ("_backward_kv", key_heads, dy, *inputs, kept_sums, deltas, dqkv),
    ):
        entry = f"{source}{name}<{parameters}>"
        grid = batch * block_heads, ceil_div(sequence, rows)
        trial.launch(source, entry, *tensors, *i32(sequence), grid=grid, block=128)
    gradient = reference.attention_backward(dy.value, qkv.value, kept_y.value, key_heads, mask)
    # Chances and their gradients are rounded to bf16, so errors go with the size of a whole row.
    for tensor, values in ((y, outputs[0]), (dqkv, gradient)):
        tensor.expect(values, 1e-3, floor=0.01 * np.abs(values).max(-1, keepdims=True))
    log_sums.expect(outputs[1])


def attention_of_64(trial):
    try_attention(trial, 2, 1, 2, 64, 64)
    try_attention(trial, 1, 128, 2, 64, 64, deviation=2)
    try_attention(trial, 1, 273, 2, 64, 64)


def attention_of_other_sizes(trial):
    try_attention(trial, 1, 273, 2, 64, 128)
    try_attention(trial, 2, 131, 3, 32, 128)
    try_attention(trial, 2, 97, 1, 128, 64)


def grouped_and_masked_attention_of_64(trial):
    try_attention(trial, 2, 131, 6, 64, 64, key_heads=2)
    # Documents end inside a tile, with a span and after one position. The offsets have no order.
    offsets = [337, 5, 6, 128, 199, 0, -1, 9999, 5, 470]
    try_attention(trial, 2, 273, 2, 64, 64, key_heads=1, masks=(offsets, 0))
    try_attention(trial, 1, 273, 2, 64, 64, key_heads=1, masks=([], 70))


def masked_attention_of_other_sizes(trial):
    try_attention(trial, 2, 161, 4, 128, 64, key_heads=2, masks=([100, 200], 37))
    try_attention(trial, 1, 300, 2, 32, 128, key_heads=1, masks=([33, 290], 129))
    try_attention(trial, 1, 70, 1, 32, 64, masks=([], 1))
    find_reaches(trial, 3, 5, [], 2**31 - 1)


def try_cross_entropy(trial, vocabulary, width, targets):
    rows, parameters, scale = len(targets), f"<{vocabulary}, {width}>", 0.125
    values = trial.generator.normal(0, 3, (rows, width)) + 100 * np.arange(rows)[:, None] - 200
    values[0, 1 : vocabulary // 2] = -np.inf
    values[:, vocabulary:] = np.nan
    logits, ids = trial.given("bf16", values), trial.given("i32", targets)
    alone, losses = trial.blank("f32", rows), trial.blank("f32", rows)
    for name, *arguments in (
        ("cross_entropy", alone),
        ("cross_entropy_backward", losses, *f32(scale)),
    ):
        trial.launch(
            "cross_entropy", name + parameters, logits, ids, *arguments, grid=rows, block=512
        )
    unknown = np.where(ids.value >= vocabulary, np.nan, 1)
    known = np.minimum(ids.value, vocabulary - 1)
    expected, gradient = reference.cross_entropy(logits.value[:, :vocabulary], known)
    alone.expect(expected * unknown, 0, floor=2e-4)
    losses.expect(expected * unknown, 0, floor=2e-4)
    gradient = np.pad(gradient, ((0, 0), (0, width - vocabulary))) * unknown[:, None]
    at_target = np.arange(width) == known[:, None]
    logits.expect(scale * gradient, 0, floor=1e-4 * (np.abs(gradient) + at_target) * scale + 1e-30)


def cross_entropy(trial):
    try_cross_entropy(trial, 50304, 50304, [0, 50303, 32768, 32767, 4099])
    try_cross_entropy(trial, 70001, 70016, [70000, -100, 65537, 70001])
    try_cross_entropy(trial, 5, 8, [4, 0, -1, 2])
    for rows, accumulate in ((1, False), (2999, True)):
        losses = trial.random("f32", rows, mean=5)
        loss, before = gradient_of(trial, [1], accumulate)
        arguments = losses, loss, *i32(rows), *f32(1 / rows), flag(accumulate)
        trial.launch("cross_entropy", "sum_losses", *arguments, grid=1)
        loss.expect(before + losses.value.mean())


def clip(trial):
    for type, count, parts, mean in (
        ("f32", 50_003, 2, 0),
        ("bf16", 50_003, 259, 0),
        ("f32", 3, 2, 0),
        ("f32", 9, 1, [0] * 8 + [np.inf]),
    ):
        gradient, size = trial.random(type, count, mean=mean), f"i64 {count}"
        partials, norm, factor = trial.scratch(parts), trial.blank("f32", 1), trial.blank("f32", 1)
        trial.launch("clip", f"sum_squares<{type}>", gradient, partials, size, grid=parts)
        trial.launch("clip", "clip_factor", partials, norm, factor, *i32(parts), *f32(9.0), grid=1)
        trial.launch("clip", f"clip<{type}>", gradient, factor, size, grid=3)
        expected = reference.clip(gradient.value, 9.0)
        norm.expect(expected[0])
        factor.expect(expected[1])
        with np.errstate(invalid="ignore"):
            gradient.expect(gradient.value * expected[1])


def try_adamw(trial, type, count, first_step, with_options=True):
    settings = [float(np.float32(value)) for value in (0.9, 0.999, 1e-8, 0.1)]
    weights, mean = trial.random("f32", count, deviation=0.02), trial.given("f32", np.zeros(count))
    variance = trial.given("f32", np.zeros(count))
    step, rate = trial.given("i32", first_step), trial.given("f32", 0.01)
    copy, factor = (
        (trial.blank("bf16", count), trial.given("f32", 0.5)) if with_options else (None, None)
    )
    state = weights.value, mean.value, variance.value
    for i in (1, 2, 3):
        # Some are small enough for epsilon to matter.
        gradient = trial.random(type, count, deviation=10.0 ** -(np.arange(count) % 10))
        trial.launch("adamw", "count_step", step, grid=1, block=1)
        arguments = weights, copy, gradient, mean, variance, step, rate, factor, f"i64 {count}"
        trial.launch("adamw", f"adamw<{type}>", *arguments, *f32(*settings), grid=2)
        clipped = gradient.value * (0.5 if with_options else 1)
        state = reference.adamw(state[0], clipped, *state[1:], first_step + i, 0.01, *settings)
    for tensor, values in zip((weights, mean, variance, copy), (*state, state[0]), strict=True):
        if tensor:
            tensor.expect(values)
    step.expect(first_step + 3, 0)


def adamw(trial):
    try_adamw(trial, "f32", 10_007, 0)
    try_adamw(trial, "bf16", 3, 5000)


def try_fills(trial, seed, stream, count, grid, with_copy=True):
    for name, numbers, expected in (
        ("fill_uniform", (-1.0, 3.0), 4 * reference.uniform(seed, stream, count) - 1),
        ("fill_normal", (0.5, 0.02), 0.5 + 0.02 * reference.normal(seed, stream, count)),
        ("fill_normal", (1.0, 0.0), np.ones(count)),
    ):
        x, copy = trial.blank("f32", count), trial.blank("bf16", count) if with_copy else None
        arguments = x, copy, trial.given("u64", np.uint64(seed)), f"u32 {stream}", f"i64 {count}"
        trial.launch("random", name, *arguments, *f32(*numbers), grid=grid)
        for tensor in filter(None, (x, copy)):
            tensor.expect(expected, 1e-6)


def random(trial):
    try_fills(trial, 0, 0, 2, 1)
    try_fills(trial, 0xFEDCBA9876543210, 4_000_000_000, 10_007, 3)


def null_arguments(trial):
    try_embedding(trial, 11, 8, "f32", 2, 5, 10, False, placed=False)
    try_norm(trial, "layer_norm", 200, "f32", 9, 2, False, fused=False)
    try_norm(trial, "rms_norm", 200, "f32", 9, 2, False, fused=False)
    try_gelu_backward(trial, 9, 8, 2, with_bias=False)
    try_adamw(trial, "f32", 5, 0, with_options=False)
    try_fills(trial, 1, 2, 5, 1, with_copy=False)


CASES = [
    adamw,
    attention_of_64,
    attention_of_other_sizes,
    bias,
    clip,
    cross_entropy,
    embedding,
    gelu,
    grouped_and_masked_attention_of_64,
    layer_norm,
    masked_attention_of_other_sizes,
    null_arguments,
    random,
    residual,
    rms_norm,
    rotary,
    swiglu,
]
