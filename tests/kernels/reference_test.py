"""The references agree with PyTorch and its autograd, and Philox with its authors' vectors."""

import numpy as np
import pytest
import reference
import torch
import torch.nn.functional as F
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def array(tensor):
    return tensor.detach().numpy().copy()


def same(ours, theirs):
    np.testing.assert_allclose(ours, array(theirs), rtol=1e-9, atol=1e-12)


def backward(y):
    dy = torch.randn_like(y)
    y.backward(dy)
    return array(dy)


def test_embedding():
    ids, tokens, positions = torch.randint(4, (3, 5)), leaf(4, 8), leaf(5, 8)
    x, flat = (F.embedding(ids, tokens) + positions).flatten(0, 1), array(ids).ravel()
    same(reference.embedding(flat, array(tokens), array(positions)), x)
    dtokens, dpositions = reference.embedding_backward(backward(x), flat, 4, 5)
    same(dtokens, tokens.grad)
    same(dpositions, positions.grad)


@pytest.mark.parametrize("centered", [True, False])
def test_norms(centered):
    x, weight, bias = leaf(5, 8), leaf(8), leaf(8)
    y = (F.layer_norm if centered else F.rms_norm)(x, [8], weight, eps=0.1) + bias
    same(reference.norm(array(x), array(weight), array(bias), 0.1, centered), y)
    gradients = reference.norm_backward(backward(y), array(x), array(weight), 0.1, centered)
    for ours, theirs in zip(gradients, (x, weight, bias), strict=True):
        same(ours, theirs.grad)


@pytest.mark.parametrize("name", ["gelu", "swiglu"])
def test_activations(name):
    x = leaf(5, 2, 8)
    y = F.gelu(x, approximate="tanh") if name == "gelu" else F.silu(x[:, 0]) * x[:, 1]
    same(getattr(reference, name)(array(x)), y)
    same(getattr(reference, f"{name}_backward")(backward(y), array(x)), x.grad)


def test_rotary():
    qkv = leaf(2, 5, 8, 8)
    frequencies = 100.0 ** -(torch.arange(0, 8, 2, dtype=torch.float64) / 8)
    angles = torch.outer(torch.arange(5), frequencies).repeat(1, 2)[:, None]
    qk = qkv[:, :, :6]
    turned = qk * angles.cos() + torch.cat([-qk[..., 4:], qk[..., :4]], -1) * angles.sin()
    y, ours = torch.cat([turned, qkv[:, :, 6:]], 2), reference.frequencies(8, 100.0)
    same(reference.rotary(array(qkv), 2, ours), y)
    same(reference.rotary(backward(y), 2, -ours), qkv.grad)


def test_stretched_frequencies():
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "original_max_position_embeddings": 8192}
    rope |= {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config = LlamaConfig(head_dim=64, rope_parameters=rope, max_position_embeddings=131072)
    theirs, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    np.testing.assert_allclose(reference.frequencies(64, 5e5, 32), array(theirs), rtol=1e-5)


def test_masks():
    mask = reference.attention_mask(2, 4, offsets=[6, 0, 99], window=3)
    assert mask[0].tolist() == [[1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 0], [0, 1, 1, 1]]
    assert mask[1].tolist() == [[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 1, 1]]
    assert reference.reaches(mask)[0].tolist() == [[0, 3], [0, 4], [0, 4], [1, 4]]


@pytest.mark.parametrize("is_masked", [False, True])
def test_attention(is_masked):
    qkv, mask = leaf(2, 5, 10, 8), reference.attention_mask(2, 5, *([2, 9], 3) * is_masked)
    how = {"attn_mask": torch.tensor(mask)[:, None]} if is_masked else {"is_causal": True}
    parts = qkv.transpose(1, 2).split([6, 2, 2], 1)
    y = F.scaled_dot_product_attention(*parts, enable_gqa=True, **how).transpose(1, 2)
    same(reference.attention(array(qkv), 2, mask)[0], y)
    same(reference.attention_backward(backward(y), array(qkv), array(y), 2, mask), qkv.grad)


def test_cross_entropy():
    logits, targets = leaf(3, 7), torch.tensor([6, -100, 0])
    losses = F.cross_entropy(logits, targets, reduction="none")
    losses.sum().backward()
    ours = reference.cross_entropy(array(logits), array(targets))
    same(ours[0], losses)
    same(ours[1], logits.grad)


def test_clipping_and_adamw():
    weights = leaf(20)
    optimizer = torch.optim.AdamW([weights], 0.1, (0.8, 0.9), 1e-3, 0.2)
    ours, moments = array(weights), (0, 0)
    for step, size in enumerate((10, 0.01, 1), 1):
        weights.grad = size * torch.randn_like(weights)
        gradient = array(weights.grad)
        length, factor = reference.clip(gradient, 2)
        same(length, torch.nn.utils.clip_grad_norm_([weights], 2))
        optimizer.step()
        settings = step, 0.1, 0.8, 0.9, 1e-3, 0.2
        ours, *moments = reference.adamw(ours, gradient * factor, *moments, *settings)
        same(ours, weights)


def test_philox():
    assert reference.philox((0, 0, 0, 0), 0) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    digits_of_pi = (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344), 0x299F31D0A4093822
    assert reference.philox(*digits_of_pi) == (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)


def test_normal_numbers_have_the_normal_distribution():
    count = 100_001
    levels = torch.special.ndtr(torch.tensor(np.sort(reference.normal(1, 2, count))))
    # Kolmogorov and Smirnov's bound, at one in a thousand.
    assert np.abs(array(levels) - np.arange(count) / count).max() < 1.95 / np.sqrt(count)
