"""examples/llama and its trainer, against transformers.

The cases run on a GPU and on the CPU. Each needs the fixture `machine`, which gives variables.
"""

import copy
import json
import math
import os
import re

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from tests.gpu.ranks import run_ranks

TOP = os.getcwd()
BUNDLES = f"{TOP}/tests/programs/llama_tiny"
# As tests/programs/BUILD has them. The last chunk of logits is a short one.
BATCH, SEQUENCE, VOCABULARY, END, PAD = 2, 40, 264, 7, 9
ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "original_max_position_embeddings": 8192}
ROPE |= {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHAPE = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
SHAPE |= {"hidden_size": 128, "intermediate_size": 96, "vocab_size": VOCABULARY}
SHAPE |= {"pad_token_id": PAD}


@pytest.fixture
def model():
    """Its weights are large enough for attention to choose, and no two norms are alike."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        **SHAPE,
        rope_parameters=dict(ROPE),
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        tie_word_embeddings=True,
        initializer_range=0.1,
        use_cache=False,
    )
    made = transformers.LlamaForCausalLM(config)
    for gains in (one for one in made.parameters() if one.ndim == 1):
        torch.nn.init.uniform_(gains, 0.5, 1.5)
    torch.nn.init.normal_(made.model.embed_tokens.weight[PAD], std=0.1)
    return made


def some_tokens(count):
    tokens = np.random.default_rng(1).integers(VOCABULARY, size=count)
    tokens[[4, 5, 30, 66]] = END
    tokens[[10, 50]] = PAD
    return tokens


def loss_of(model, windows, is_packed=False):
    """transformers takes positions that start again for a new document."""
    ids, targets = torch.tensor(windows[:, :-1]), torch.tensor(windows[:, 1:])
    places = torch.arange(SEQUENCE).expand_as(ids)
    starts = torch.where((ids == END).roll(1, 1) & is_packed, places, 0).cummax(1).values
    logits = model(ids, position_ids=places - starts).logits
    return torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten())


def stacked(model, part):
    """By the manifest's names: `part` of each of the weights that lie in that tensor, in order."""
    layers, gains = model.model.layers, []
    stacks = {"tokens": {"tokens": part(model.model.embed_tokens.weight)}}
    for i, layer in enumerate(layers):
        gains += [layer.input_layernorm, layer.post_attention_layernorm]
        own = {name: part(one) for name, one in layer.named_parameters() if one.ndim == 2}
        stacks[f"blocks.{i}.w"] = {n: one.T if "down" in n else one for n, one in own.items()}
    norms = enumerate([*gains, model.model.norm])
    return stacks | {"gains": {n: part(one.weight)[None] for n, one in norms}}


def error(value, exact):
    return float((value - exact).norm() / exact.norm())


def inputs_for(directory, model, windows, is_packed=False):
    """Saves the weights and the batch, and returns the options of `megaaot run` that give them."""
    ids = windows[:, :-1].astype(np.int32)
    offsets = ((ids.ravel() == END) & is_packed) * np.arange(1, ids.size + 1, dtype=np.int32)
    given = {"ids": ids, "targets": windows[:, 1:].astype(np.int32).ravel(), "offsets": offsets}
    given["rate"] = np.float32(0)
    for name, weights in stacked(model, torch.Tensor.detach).items():
        whole = torch.cat([*weights.values()])
        if name == "gains":
            given[name] = whole.numpy()
        else:
            given[f"{name}.half"] = whole.bfloat16().view(torch.uint16).numpy()
    for name, value in given.items():
        np.save(directory / f"{name}.npy", value)
    return [f"--shared={BUNDLES}/shared", *(f"--in={name}={name}.npy" for name in given)]


@pytest.mark.parametrize("is_packed", [False, True])
def test_the_loss_and_every_gradient_agree_with_transformers(megaaot, machine, model, is_packed):
    """Both are measured against transformers in f32, so that bf16's own error sets the scale."""
    windows = some_tokens(BATCH * (SEQUENCE + 1)).reshape(BATCH, -1)
    outputs = {name: f"{name}.gradient" for name in stacked(model, torch.Tensor.detach)}
    outputs["gains"] = "dgains"
    files = inputs_for(megaaot.directory, model, windows, is_packed)
    files += [f"--out={name}={name}.npy" for name in (*outputs.values(), "loss_so_far")]
    megaaot("run", f"{BUNDLES}/one.lock", "--graph=accumulate", *files, env=machine)

    rounded = copy.deepcopy(model)
    (loss := loss_of(model, windows, is_packed)).backward()
    with torch.autocast("cpu", torch.bfloat16):
        rounded_loss = loss_of(rounded, windows, is_packed)
    rounded_loss.backward()
    exact, autocast = (stacked(one, lambda weight: weight.grad) for one in (model, rounded))
    for stack, gradients in exact.items():
        whole = torch.tensor(np.load(megaaot.directory / f"{outputs[stack]}.npy"))
        pieces = whole.split([len(one) for one in gradients.values()])
        for (name, gradient), piece in zip(gradients.items(), pieces, strict=True):
            ours, theirs = error(piece, gradient), error(autocast[stack][name], gradient)
            print(f"{stack} {name}: ours {ours:.2e}, autocast {theirs:.2e}")
            assert ours < 2 * theirs < 0.1
    padding = torch.tensor(np.load(megaaot.directory / "tokens.gradient.npy")[PAD])
    assert error(padding, exact["tokens"]["tokens"][PAD]) < 0.1
    assert np.load(megaaot.directory / "loss_so_far.npy") == pytest.approx(loss.item(), abs=5e-3)


def test_the_rotary_embedding_has_the_configs_stretch(megaaot):
    """It shows in no loss at this sequence length. The kernels' cases check its arithmetic."""
    (bundle,) = megaaot.json("inspect", f"{BUNDLES}/one.lock", f"--shared={BUNDLES}/shared")[
        "bundles"
    ]
    symbols = [one["symbol"] for one in bundle["kernels"] if "rotary" in one["symbol"]]
    assert [re.findall(r"Li(\d+)E", one)[3:] for one in symbols] == 2 * [["32", "2048", "8192"]]


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_gradients_norm_is_that_of_all_the_weights(megaaot, machine, model, ranks):
    """Adam hides a gradient's scale, so the losses wouldn't show a wrong norm or a wrong mean."""
    windows = some_tokens(BATCH * (SEQUENCE + 1)).reshape(BATCH, -1)
    words = "run", f"{BUNDLES}/several.lock", "--set=micro_batches=1", "--graph=train", "--json"
    words += *inputs_for(megaaot.directory, model, windows), "--id-file=id"
    loss_of(model, windows).backward()
    expected = torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()
    for result in run_ranks(megaaot, ranks, *words, env=machine):
        assert json.loads(result.stdout)["outputs"]["gradient_norm"] == pytest.approx(
            [expected], 3e-3
        )


@pytest.fixture
def trainer(megaaot, machine):
    np.save(megaaot.directory / "tokens.npy", some_tokens(2000))
    # It has just one window to train on, and one that is held out.
    np.save(megaaot.directory / "two.npy", some_tokens(2 * (SEQUENCE + 1)))
    megaaot.program = megaaot.top / "examples/llama/train"
    megaaot.env |= machine | {"MEGAAOT_SHARED": f"{BUNDLES}/shared"}
    return megaaot


def curve(result, what="loss"):
    found = re.findall(rf"^step (\d+) {what} (\S+)", result.stdout, re.MULTILINE)
    return {int(step): float(loss) for step, loss in found}


def loaded(folder):
    how = {"dtype": torch.float32, "output_loading_info": True}
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, **how)
    assert not any(report.values())
    model.config.use_cache = False
    return model


@pytest.mark.parametrize(("lock", "max_norm"), [("one", 1), ("unclipped", math.inf)])
def test_training_a_saved_model_follows_pytorch(trainer, model, lock, max_norm):
    model.save_pretrained(trainer.directory / "first", max_shard_size="300KB")
    options = "--from=first", "--to=last", f"--end-token={END}", "--rate=0.002", "--warmup=3"
    result = trainer(f"{BUNDLES}/{lock}.lock", "two.npy", "--steps=3", "--report=1", *options)

    first, losses = copy.deepcopy(model), {}
    training, held_out = np.load(trainer.directory / "two.npy").reshape(2, 1, -1)
    groups = [
        {"params": [one for one in model.parameters() if one.ndim == axes], "weight_decay": decay}
        for axes, decay in ((1, 0), (2, 0.1))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    for step in (1, 2, 3):
        (loss := loss_of(model, training, True)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        for group in optimizer.param_groups:
            group["lr"] = 0.002 * step / 3
        optimizer.step()
        optimizer.zero_grad()
        losses[step] = loss.item()
    assert losses[3] < losses[1] - 1 and curve(result) == pytest.approx(losses, abs=0.02)
    last = loaded(trainer.directory / "last")
    for ours, theirs, before in zip(
        *(one.parameters() for one in (last, model, first)), strict=True
    ):
        assert error((ours - before).detach(), (theirs - before).detach()) < 0.2
    expected = loss_of(last, held_out, True).item()
    assert curve(result, "held-out loss")[3] == pytest.approx(expected, abs=0.02)


def test_a_model_from_scratch_loads_in_transformers(trainer, model):
    words = f"{BUNDLES}/one.lock", "two.npy", "--steps=2", "--rate=0.02"
    result = trainer(*words, "--checkpoint=saved")
    trainer(*words, "--checkpoint=saved", "--resume", "--to=new")
    assert "new holds a model; add --resume" in trainer(*words, "--to=new", code=1).stderr
    (trainer.directory / "other").write_bytes((trainer.directory / "saved").read_bytes())
    refusal = trainer(*words, "--checkpoint=other", "--resume", "--to=new", code=1)
    assert "a run with another --checkpoint" in refusal.stderr
    assert curve(result)[1] == pytest.approx(math.log(VOCABULARY), abs=0.1)
    new, held_out = (
        loaded(trainer.directory / "new"),
        some_tokens(2 * SEQUENCE + 2).reshape(2, -1)[1:],
    )
    assert curve(result, "held-out loss")[2] == pytest.approx(
        loss_of(new, held_out).item(), abs=0.01
    )
    for name in (*SHAPE, "rope_parameters", "rms_norm_eps", "tie_word_embeddings"):
        assert getattr(new.config, name) == getattr(model.config, name)


@pytest.mark.parametrize("start", ["--seed=3", "--from=first"])
def test_ranks_that_shard_train_as_one_does_and_their_checkpoint_suits_it(trainer, model, start):
    model.save_pretrained(trainer.directory / "first")
    words = (
        f"{BUNDLES}/several.lock",
        "tokens.npy",
        "--steps=4",
        "--report=1",
        "--rate=0.003",
        start,
    )
    alone = trainer(*words, "--micro-batches=2", "--to=alone")
    saving = "--checkpoint=saved", "--to=mixed"
    first, _ = run_ranks(trainer, 2, *words, *saving, "--id-file=id1", "--stop=2")
    second = trainer(*words, *saving, "--micro-batches=2", "--resume", "--stop=3")
    third, _ = run_ranks(trainer, 2, *words, *saving, "--id-file=id2", "--resume")
    assert curve(first) | curve(second) | curve(third) == pytest.approx(curve(alone), abs=2e-3)
    ours, theirs = (loaded(trainer.directory / name).parameters() for name in ("mixed", "alone"))
    assert max(error(a.detach(), b.detach()) for a, b in zip(ours, theirs, strict=True)) < 0.01


def first_loss(trainer, *words):
    """It stops the trainer there, before its evaluation."""
    with trainer.start(f"{BUNDLES}/one.lock", *words) as process:
        line = process.stdout.readline() or process.stderr.read()
        process.kill()
    assert line.startswith("step 1 loss")
    return line.split()[3]


def test_every_form_of_the_same_tokens_trains_alike(trainer):
    tokens, folder = some_tokens(200) % 127 + 1, trainer.directory
    tokens.astype("u1").tofile(folder / "text")
    forms = [["text"]]
    for type in ("u2", "i8"):
        np.save(folder / f"{type}.npy", tokens.astype(type).reshape(4, -1))
        forms.append([f"{type}.npy"])
    for type, magic in (("u2", 20240520), ("u4", 20240801)):
        tokens.astype(type).tofile(folder / f"{type}.bin")
        header = np.pad(np.int32([magic, 1, len(tokens)]), (0, 253)).tobytes()
        (folder / f"{magic}.bin").write_bytes(header + tokens.astype(type).tobytes())
        forms += [[f"{type}.bin", f"--token-bytes={type[1]}"], [f"{magic}.bin"]]
    assert len({first_loss(trainer, *form) for form in forms}) == 1


def test_every_form_of_the_same_model_trains_alike(trainer, model):
    # These values are exact in each type.
    model.half().bfloat16().half()
    for name in ("float16", "bfloat16", "float32"):
        model.to(getattr(torch, name)).save_pretrained(trainer.directory / name)
    tensors = {name: one.clone() for name, one in model.state_dict().items()}
    assert "lm_head.weight" in tensors
    safetensors.torch.save_file(tensors, trainer.directory / "float32/model.safetensors")
    # As releases before 5 wrote it, and an editor on Windows saved it.
    config = json.loads((path := trainer.directory / "float32/config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope, "head_dim": None}
    path.write_text(json.dumps(config, indent="\t"), encoding="utf-8-sig", newline="\r\n")
    losses = (
        first_loss(trainer, "two.npy", f"--from={n}") for n in ("float16", "bfloat16", "float32")
    )
    assert len(set(losses)) == 1


def test_tokens_that_would_be_misread_are_refused(trainer):
    tokens, folder = some_tokens(100), trainer.directory
    for name, array in {
        "floats": tokens.astype("f4"),
        "big": tokens.astype(">u2"),
        "columns": np.asfortranarray(tokens.reshape(2, -1)),
        "negative": np.full(100, -100, "i2"),
        "large": np.full(100, VOCABULARY),
    }.items():
        np.save(folder / f"{name}.npy", array)
    (folder / "raw.bin").write_bytes(tokens.astype("u2").tobytes())
    torch.save(torch.tensor(tokens), folder / "saved.pt")
    (folder / "text").write_text(100 * "a")
    (folder / "cut.npy").write_bytes((folder / "two.npy").read_bytes()[:-1])
    for words, message in [
        *(
            (f"{name}.npy", "little-endian integers in C's")
            for name in ("floats", "big", "columns")
        ),
        ("negative.npy", "is -100, and the model's vocabulary has 264"),
        ("large.npy", "is 264, and the model's vocabulary has 264"),
        ("raw.bin", "give --token-bytes"),
        ("raw.bin --token-bytes=4", "has 50 tokens"),
        ("saved.pt --token-bytes=8", "is an archive"),
        ("text --from=model", "tokenize it first"),
        ("cut.npy", "ends inside a token"),
        ("two.npy --token-bytes=2", "leave --token-bytes out"),
        ("two.npy --end-token=264", "not in the model's vocabulary"),
    ]:
        assert message in trainer(f"{BUNDLES}/one.lock", *words.split(), code=1).stderr


def test_a_model_that_the_bundle_would_get_wrong_is_refused(trainer, model):
    model.save_pretrained(folder := trainer.directory / "model")
    config, weights = folder / "config.json", folder / "model.safetensors"
    kept, whole = json.loads(config.read_text()), weights.read_bytes()

    def refusal(*words):
        return trainer(f"{BUNDLES}/one.lock", "two.npy", *words or ["--from=model"], code=1).stderr

    assert "give it a new folder" in refusal("--from=model", "--to=./model/")
    for resuming in ((), ("--resume", "--checkpoint=saved")):
        assert "that this trainer didn't write" in refusal("--to=model", *resuming)
    for change, message in [
        ({"num_attention_heads": 2, "head_dim": 64}, "--set heads=2 --set key_heads=2"),
        ({"rms_norm_eps": 1e-6}, "--set epsilon=1e-06"),
        ({"pad_token_id": None}, "--set pad_token=-1"),
        ({"pad_token_id": -1}, "--set pad_token=263"),
        ({"pad_token_id": VOCABULARY}, "a pad_token_id that isn't in its vocabulary"),
        ({"rope_parameters": {"rope_theta": 1e4}}, "--set rope_base=10000 --set rope_stretch=1 "),
        ({"rope_parameters": ROPE | {"rope_type": "yarn"}}, "by 'yarn'"),
        ({"rope_parameters": ROPE | {"low_freq_factor": 2}}, "only Llama 3.1's way"),
        ({"tie_word_embeddings": False}, "tied embeddings"),
        ({"hidden_act": "gelu"}, "SwiGLU"),
        ({"attention_dropout": 0.1}, "with dropout"),
        ({"is_causal": False}, "isn't causal"),
        ({"head_dim": 64}, "don't add up to hidden_size"),
    ]:
        config.write_text(json.dumps(kept | change))
        assert message in refusal()
    config.write_text(json.dumps(kept))

    tensors, name = safetensors.torch.load(whole), "model.layers.1.mlp.down_proj.weight"
    for change, message in [
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(128)}, "has no place"),
        ({name: tensors[name].T.contiguous()}, f"another shape of {name}"),
        ({name: tensors[name].to(torch.int8)}, "as 'I8'"),
        ({name: tensors[name] / 0}, "inf in"),
        ({"lm_head.weight": torch.ones(VOCABULARY, 128)}, "a head of its own"),
        ({name: None}, f"no file in model has {name}"),
    ]:
        changed = {key: one for key, one in (tensors | change).items() if one is not None}
        safetensors.torch.save_file(changed, weights)
        assert message in refusal()
    for contents, message in [(whole[:-1], "cut short"), (b"version https://git-lfs", "Git LFS")]:
        weights.write_bytes(contents)
        assert message in refusal()
    for file in (weights, folder / "model-00001-of-00001.safetensors"):
        file.write_bytes(whole)
    assert "remove the older" in refusal()
