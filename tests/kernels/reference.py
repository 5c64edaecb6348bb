"""What each kernel of the library computes, in plain NumPy and float64."""

import numpy as np


def embedding(ids, tokens, positions):
    return tokens[ids] + positions[np.arange(len(ids)) % len(positions)]


def embedding_backward(dx, ids, vocabulary, sequence):
    dtokens, dpositions = np.zeros((vocabulary, dx.shape[1])), np.zeros((sequence, dx.shape[1]))
    np.add.at(dtokens, ids, dx)
    np.add.at(dpositions, np.arange(len(ids)) % sequence, dx)
    return dtokens, dpositions


def statistics(x, epsilon, centered):
    """Each row's mean and the inverse of its deviation. RMSNorm is not centered."""
    mean = x.mean(-1, keepdims=True) * centered
    return mean, 1 / np.sqrt(((x - mean) ** 2).mean(-1, keepdims=True) + epsilon)


def norm(x, weight, bias, epsilon, centered):
    mean, inverse = statistics(x, epsilon, centered)
    return (x - mean) * inverse * weight + bias


def norm_backward(dy, x, weight, epsilon, centered):
    """The gradients of x, the weight and the bias."""
    mean, inverse = statistics(x, epsilon, centered)
    unit, g = (x - mean) * inverse, dy * weight
    dx = g - g.mean(-1, keepdims=True) * centered - unit * (g * unit).mean(-1, keepdims=True)
    return dx * inverse, (dy * unit).sum(0), dy.sum(0)


def gelu_tanh(x):
    return np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))


def gelu(x):
    return 0.5 * x * (1 + gelu_tanh(x))


def gelu_backward(dy, x):
    slope = np.sqrt(2 / np.pi) * (1 + 3 * 0.044715 * x**2)
    return dy * 0.5 * (1 + gelu_tanh(x) + x * (1 - gelu_tanh(x) ** 2) * slope)


def swiglu(x):
    gate, value = x[:, 0], x[:, 1]
    return gate / (1 + np.exp(-gate)) * value


def swiglu_backward(dy, x):
    gate, value = x[:, 0], x[:, 1]
    s = 1 / (1 + np.exp(-gate))
    return np.stack([dy * value * (s + gate * s * (1 - s)), dy * gate * s], axis=1)


def frequencies(size, base, stretch=1, short=2048, long=8192):
    plain = base ** (-np.arange(0, size, 2) / size)
    kept = np.interp(plain / (2 * np.pi), [1 / long, 1 / short], [0, 1])
    return plain * (kept + (1 - kept) / stretch)


def rotary(qkv, key_heads, frequencies):
    """`qkv` is [batch, sequence, heads + 2 * key_heads, size]. The backward negates the angles."""
    first, second = np.split(qkv[:, :, :-key_heads], 2, -1)
    angles = np.arange(qkv.shape[1])[:, None, None] * frequencies
    turned = (first + 1j * second) * np.exp(1j * angles)
    return np.concatenate(
        [np.concatenate([turned.real, turned.imag], -1), qkv[:, :, -key_heads:]], 2
    )


def softmax(x):
    """The chances, and the log of each row's sum of exponentials."""
    top = x.max(-1, keepdims=True)
    log_sums = top + np.log(np.exp(x - top).sum(-1, keepdims=True))
    return np.exp(x - log_sums), log_sums[..., 0]


def attention_mask(batch, sequence, offsets=(), window=0):
    """[batch, query, key]: whether the two meet."""
    documents = np.searchsorted(sorted(offsets), np.arange(batch * sequence), "right")
    documents = documents.reshape(batch, sequence)
    distance = np.arange(sequence)[:, None] - np.arange(sequence)
    is_near = (distance >= 0) & (distance < (window or sequence))
    return is_near & (documents[:, :, None] == documents[:, None])


def reaches(mask):
    """Each position's first key, and the end of its queries."""
    return np.stack([mask.argmax(2), mask.shape[1] - mask[:, ::-1].argmax(1)], -1)


def attend(qkv, key_heads, mask):
    """q, k and v as [batch, heads, sequence, size], the chances, and the log sums."""
    q, k, v = np.split(qkv.swapaxes(1, 2), [-2 * key_heads, -key_heads], 1)
    k, v = (one.repeat(q.shape[1] // key_heads, 1) for one in (k, v))
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    return q, k, v, *softmax(np.where(mask[:, None], scores, -np.inf))


def attention(qkv, key_heads, mask):
    """The output, and the log sums in base 2."""
    *_, v, chances, log_sums = attend(qkv, key_heads, mask)
    return (chances @ v).swapaxes(1, 2), log_sums / np.log(2)


def attention_backward(dy, qkv, y, key_heads, mask):
    q, k, v, chances, _ = attend(qkv, key_heads, mask)
    dy = dy.swapaxes(1, 2)
    deltas = (dy * y.swapaxes(1, 2)).sum(-1, keepdims=True)
    dscores = chances * (dy @ v.swapaxes(-1, -2) - deltas) / np.sqrt(q.shape[-1])
    shared = dscores.swapaxes(-1, -2) @ q, chances.swapaxes(-1, -2) @ dy
    dk, dv = (one.reshape(len(q), key_heads, -1, *q.shape[2:]).sum(2) for one in shared)
    return np.concatenate([dscores @ k, dk, dv], 1).swapaxes(1, 2)


def cross_entropy(logits, targets):
    """Each row's loss, and the gradient of their sum."""
    gradient, log_sums = softmax(logits)
    chosen, counts = (np.arange(len(targets)), np.maximum(targets, 0)), targets >= 0
    gradient[chosen] -= 1
    return np.where(counts, log_sums - logits[chosen], 0), gradient * counts[:, None]


def clip(gradient, max_norm):
    """The norm, and the factor that clips it."""
    length = np.sqrt((gradient**2).sum())
    return length, np.minimum(1, max_norm / (length + 1e-6))


def adamw(weights, gradient, mean, variance, step, rate, beta1, beta2, epsilon, decay):
    mean = beta1 * mean + (1 - beta1) * gradient
    variance = beta2 * variance + (1 - beta2) * gradient**2
    change = mean / (1 - beta1**step) / (np.sqrt(variance / (1 - beta2**step)) + epsilon)
    return weights * (1 - rate * decay) - rate * change, mean, variance


def philox(counter, seed):
    """Philox4x32-10 of four words, each an integer or an array of uint64."""
    a, b, c, d = counter
    mask = 0xFFFFFFFF
    for i in range(10):
        key0, key1 = (seed + i * 0x9E3779B9) & mask, ((seed >> 32) + i * 0xBB67AE85) & mask
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (
            (second >> 32) ^ b ^ key0,
            second & mask,
            (first >> 32) ^ d ^ key1,
            first & mask,
        )
    return a, b, c, d


def uniform(seed, stream, count):
    groups = np.arange((count + 3) // 4, dtype=np.uint64)
    words = np.stack(philox((groups, groups * 0, groups * 0 + stream, groups * 0), seed), axis=1)
    return (words.ravel()[:count] >> 8) / 2**24


def normal(seed, stream, count):
    first, second = uniform(seed, stream, count + count % 2).reshape(-1, 2).T
    radius, angle = np.sqrt(-2 * np.log(1 - first)), 2 * np.pi * second
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1).ravel()[:count]
