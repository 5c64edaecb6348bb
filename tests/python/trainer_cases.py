"""Hugging Face's Trainer logs and learns the same from recordings as it does plainly.

The cases run on a GPU and on the simulated one. Each needs the fixture `adapter`.
"""

import contextlib
import copy
import ctypes
import functools
import gc
import importlib
import itertools
import multiprocessing
import os
import random
import socket
import sqlite3
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy
import pytest
import torch
import transformers
from torch import save

HAS_GPU = torch.cuda.is_available()
# One shape of batch, and no evaluation, for the cases that are about something else.
QUICK = {"examples": 16, "eval_strategy": "no", "save_strategy": "no", "num_train_epochs": 1}
CLOSE = {"rtol": 1e-3, "atol": 2e-5}
ROUGHLY = {"rtol": 5e-2, "atol": 2e-2}  # in 16 bits


@pytest.fixture
def job(adapter, tmp_path, monkeypatch):
    """trainer_job.py. Each case has a cache of its own, so that it records."""
    monkeypatch.setenv("MEGAAOT_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("trainer_job")


def trained(job, is_recorded, change=None, options=None, resume=None, **settings):
    gc.collect()
    importlib.import_module("accelerate.state").AcceleratorState._reset_state(True)
    trainer = job.make_trainer("ours" if is_recorded else "plain", **settings)
    if change:
        change(trainer)
    if is_recorded:
        job.megaaot.transformers.enable(trainer, **options or {})
    trainer.train(resume)
    return trainer


def agree(job, change=None, options=None, tolerances=CLOSE, **settings):
    plain, ours = (job.outcome(trained(job, one, change, options, **settings)) for one in (0, 1))
    torch.testing.assert_close(ours, plain, equal_nan=True, **tolerances)
    return plain


@pytest.mark.filterwarnings("error::UserWarning:torch.optim", "error::UserWarning:transformers")
@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_logs_checkpoints_and_a_resume_are_those_of_the_plain_trainer(job, kind, tmp_path):
    plain = agree(job, kind=kind)
    assert {"eval_loss", "eval_logits", "grad_norm"} <= {
        key for one in plain["logs"] for key in one
    }
    files = [
        {one.name: one for one in (tmp_path / name / "checkpoint-2").iterdir()}
        for name in ("plain", "ours")
    ]
    assert files[0].keys() == files[1].keys()
    states = [torch.load(one["optimizer.pt"]) for one in files]
    torch.testing.assert_close(states[1]["state"], states[0]["state"], **CLOSE)
    assert states[1]["param_groups"] == states[0]["param_groups"]
    assert files[1]["rng_state.pth"].read_bytes() == files[0]["rng_state.pth"].read_bytes()
    # Each resumes from the other's.
    for is_recorded, folder in [(True, "plain"), (False, "ours")]:
        resumed = trained(job, is_recorded, resume=f"{folder}/checkpoint-2", kind=kind)
        torch.testing.assert_close(job.outcome(resumed)["weights"], plain["weights"], **CLOSE)


def test_a_hit_never_calls_the_model_the_clipping_or_the_optimizer(job, capsys):
    def announce(trainer):
        trainer.model.lm_head.register_forward_hook(lambda *_: print("plain work"))
        trainer.create_optimizer().register_step_post_hook(lambda *_: print("plain work"))

    settings = QUICK | {"eval_strategy": "steps"}
    trained(job, True, announce, **settings)
    assert "plain work" in capsys.readouterr().out
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        trained(job, True, announce, **settings)
    assert "plain work" not in capsys.readouterr().out
    # The simulated GPU launches a graph by running its operators.
    assert not HAS_GPU or not any("_norm" in event.name for event in profile.events())


@pytest.mark.parametrize(
    "settings",
    [
        {"kind": "lora", "gradient_checkpointing": True},
        {"label_smoothing_factor": 0.1, "max_grad_norm": 0, "optim": "adamw_torch"},
        {
            "optim": "adafactor",
            "include_num_input_tokens_seen": "all",
            "torch_empty_cache_steps": 1,
        },
    ],
    ids=lambda settings: "-".join(settings),
)
def test_settings_mean_what_they_did(job, settings):
    agree(job, **QUICK | settings)


def test_bf16(job):
    agree(job, tolerances=ROUGHLY, **QUICK, bf16=True)


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
def test_a_step_that_overflows_is_skipped_as_it_would_be(job, optim):
    def overflow_twice(trainer):
        """On the simulated GPU accelerate makes no scaler, and floats have 32 bits."""
        accelerator, device = trainer.accelerator, trainer.args.device.type
        accelerator.scaler = torch.GradScaler(device, 2.0**126, 2.0, 2.0**-58, growth_interval=2)
        accelerator.native_amp, accelerator.state._mixed_precision = True, "fp16"
        trainer.model.lm_head.register_forward_hook(lambda _, __, logits: logits * 64)

    settings = QUICK | {"optim": optim, "fp16": HAS_GPU, "num_train_epochs": 3}
    logs = agree(job, overflow_twice, tolerances=ROUGHLY, **settings)["logs"]
    is_finite = [one["grad_norm"] < torch.inf for one in logs if "grad_norm" in one]
    assert not is_finite[0] and is_finite[-1]


class Watcher(transformers.TrainerCallback):
    def __init__(self, seen):
        self.seen = seen

    def note(self, *_, model, **__):
        weight = model.lm_head.weight
        self.seen.append((weight.detach().clone(), weight.grad is not None and weight.grad.clone()))

    def on_pre_optimizer_step(self, *args, model, **_):
        self.note(model=model)
        model.lm_head.weight.grad[:3] = 0

    on_step_begin = on_substep_end = on_optimizer_step = on_step_end = note


def test_callbacks_see_and_change_the_gradients(job):
    seen = []
    agree(job, lambda trainer: trainer.add_callback(Watcher(seen)), **QUICK)
    assert len(seen) == 20
    torch.testing.assert_close(seen[10:], seen[:10], **CLOSE)


class Distiller(transformers.Trainer):
    def __init__(self, model, *args, **kwargs):
        super().__init__(model, *args, **kwargs)
        self.teacher = copy.deepcopy(self.model).eval()

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        with torch.no_grad():
            wanted = self.teacher(**inputs).logits
        loss = outputs.loss + (outputs.logits - wanted).square().mean()
        return (loss, outputs) if return_outputs else loss


def test_a_subclass_with_a_loss_and_a_model_of_its_own(job):
    settings = QUICK | {"eval_strategy": "steps", "kind": "bert"}
    agree(job, kind_of_trainer=Distiller, **settings)


def test_a_loss_that_counts_the_padding_is_refused_until_batches_are_left_alone(job, adapter):
    settings = QUICK | {"kind_of_trainer": Distiller, "examples": 8}
    for options in ({}, {"on_miss": "eager"}):
        with pytest.raises(adapter.UsageError, match=r"from 32 to 64 tokens changes.*lengths=\[\]"):
            trained(job, True, options=options, **settings)
    agree(job, options={"lengths": []}, **settings)


def keep_sums(trainer, logits, _):
    trainer.sums = logits.detach().sum(-1)
    return 0


@pytest.mark.parametrize(
    ("term", "changed"),
    [
        (lambda _, logits, mask: 1e-3 * logits.square().sum() / mask.sum() / 97, "gradients"),
        (lambda self, logits, _: self.weight * logits.square().sum(), "result"),
        (lambda _, logits, mask: 1e-3 * (logits.square().sum(-1) * mask).mean(), "means"),
        (keep_sums, r"self\.sums"),
    ],
    ids=["small", "weighted by 0 at first", "masked mean", "kept"],
)
def test_a_term_that_counts_the_padding_is_refused(job, adapter, term, changed):
    class Regularizer(transformers.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **kwargs)
            return loss + term(self, outputs.logits, inputs["attention_mask"])

    def add_weight(trainer):
        trainer.weight = torch.zeros((), device=trainer.args.device)

    with pytest.raises(adapter.UsageError, match=f"changes this step's {changed}"):
        trained(job, True, add_weight, kind_of_trainer=Regularizer, kind="lora", bf16=True, **QUICK)


@pytest.mark.parametrize("on_miss", ["record", "eager"])
@pytest.mark.filterwarnings("ignore:.*no bundle")
def test_a_subclass_sees_each_batch_once(job, on_miss):
    class Keeper(transformers.Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.model.config.pad_token_id = -1
            self.seen, self.mean = {"rows": []}, torch.zeros((), device=self.args.device)

        def _prepare_inputs(self, inputs):
            inputs = super()._prepare_inputs(inputs)
            return {**inputs, "input_ids": inputs["input_ids"] // 2}

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(inputs.pop("input_ids"), **inputs)
            if not return_outputs:
                self.mean.lerp_(outputs.loss.detach(), 0.5)
            return (outputs.loss, outputs) if return_outputs else outputs.loss

        def prediction_step(self, model, inputs, *args, **kwargs):
            self.seen["rows"].append(len(inputs["labels"]))
            found = super().prediction_step(model, inputs, *args, **kwargs)
            model.generate(inputs["input_ids"][:1, :3], max_new_tokens=2, pad_token_id=0)
            return found

    outcomes = []
    for is_recorded in (False, True):
        gc.collect()
        trainer = job.make_trainer(
            "out", kind_of_trainer=Keeper, **QUICK | {"eval_strategy": "steps"}
        )
        if is_recorded:
            job.megaaot.transformers.enable(trainer, state={"mean": trainer.mean}, on_miss=on_miss)
        trainer.train()
        outcomes.append((job.outcome(trainer), trainer.seen, trainer.mean))
    torch.testing.assert_close(outcomes[1], outcomes[0], **CLOSE)


def test_a_refusal_names_the_trainers_attribute_as_vouch_takes_it(job, adapter):
    class Counter(transformers.Trainer):
        calls = 0

        def compute_loss(self, *args, **kwargs):
            self.calls += 1
            return super().compute_loss(*args, **kwargs)

    with pytest.raises(adapter.UsageError, match=r"changes self\.calls.*vouch=\['self\.calls'\]"):
        trained(job, True, kind_of_trainer=Counter, **QUICK)
    agree(job, options={"vouch": ["self.calls"]}, kind_of_trainer=Counter, **QUICK)


def test_a_collators_own_generator_isnt_advanced_by_reading_ahead(job):
    def add_noise(trainer):
        generator = numpy.random.default_rng(1)

        def collate(examples):
            batch = job.collate(examples)
            batch["labels"][:, generator.integers(1, 5)] = -100
            return batch

        trainer.data_collator = collate

    agree(job, add_noise, **QUICK)


def test_a_generator_and_a_count_in_globals_arent_advanced_either(job):
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, _):
            global fetched
            fetched += 1
            row = shared_noise.integers(1, 90, 5 + fetched % 30).tolist()
            return {"input_ids": row, "labels": row}

    def begin(trainer):
        global fetched, shared_noise
        fetched, shared_noise = 0, numpy.random.default_rng(1)
        trainer.train_dataset = Noisy()

    agree(job, begin, **QUICK)


def hidden_generator(_):
    """As an extension's: no search finds it, and it has no state to put back."""
    return map(hash, itertools.count(1)).__next__


def shared_count(_):
    count = multiprocessing.Value("i", 0)

    def draw():
        with count.get_lock():
            count.value += 1
            return count.value

    return draw


def file_offset(undo):
    Path("numbers").write_bytes(bytes(range(256)))
    number = os.open("numbers", os.O_RDONLY)
    undo.callback(os.close, number)
    return lambda: os.read(number, 1)[0]


def connection(undo):
    ours, theirs = map(undo.enter_context, socket.socketpair())
    theirs.sendall(bytes(range(256)))
    return lambda: ours.recv(1)[0]


def drawing_rarely(draw):
    """Only example 1 draws, and it is not among the 16 that are sampled from 32."""

    class Rare(torch.utils.data.Dataset):
        def __len__(self):
            return 32

        def __getitem__(self, index):
            first = draw() if index == 1 else index
            row = [1 + (first + place) % 90 for place in range(20)]
            return {"input_ids": row, "labels": row}

    return Rare()


@pytest.mark.parametrize("make", [hidden_generator, shared_count, file_offset])
def test_reading_ahead_advances_nothing_that_a_rare_example_draws_from(job, make, monkeypatch):
    def begin(trainer):
        trainer.train_dataset = drawing_rarely(make(undo))

    Path("keys").touch()
    monkeypatch.setenv("MEGAAOT_KEY_LOG", str(Path("keys").absolute()))
    with contextlib.ExitStack() as undo:
        agree(job, begin, **QUICK)


def test_data_behind_an_open_connection_is_a_stream(job, adapter, monkeypatch):
    def begin(trainer, count=16):
        draw = connection(undo)

        class Remote(torch.utils.data.Dataset):
            def __len__(self):
                return count

            def __getitem__(self, _):
                ids = [1 + draw(), *range(1, 20)]
                return {"input_ids": ids, "labels": ids}

        trainer.train_dataset = Remote()

    with contextlib.ExitStack() as undo, pytest.warns(match="Bad file descriptor.*as a stream"):
        agree(job, begin, **QUICK)
        with pytest.raises(adapter.UsageError, match=r"can't be read ahead.*drop_last"):
            trained(job, True, lambda one: begin(one, 18), {"on_miss": "error"}, **QUICK)


def source_of(loader):
    foresight = importlib.import_module("megaaot._frameworks.foresight")
    return foresight.Source(lambda: loader, torch.nn.Identity(), None)


def test_a_samplers_length_is_read_ahead_too(job):
    picker = torch.Generator()

    class Buckets:
        def __iter__(self):
            return iter(torch.randperm(8, generator=picker).view(2, 4).tolist())

        def __len__(self):
            return len([*iter(self)])

    before = picker.get_state()
    source = source_of(torch.utils.data.DataLoader(torch.ones(8, 2), batch_sampler=Buckets()))
    assert source.length == 2 and source.usual and picker.get_state().equal(before)


def write_in_c(path):
    if not ctypes.CDLL(None).fopen(path.encode(), b"w"):
        raise OSError(path)


def reading_with(work, workers):
    class Working(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            work(index)
            return torch.ones(2)

    return source_of(torch.utils.data.DataLoader(Working(), num_workers=workers))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "write",
    [
        lambda *given: torch.save(*given),
        lambda *given: save(*given),
        lambda value, path: numpy.save(path, value),
        lambda _, path: write_in_c(path),
        lambda _, path: subprocess.run(["touch", path], check=True),
        lambda _, path: os.rename(tempfile.mkstemp(dir=".")[1], path),
        lambda _, path: os.link(tempfile.mkstemp(dir=".")[1], path),
    ],
)
def test_reading_ahead_fills_no_cache_on_disk(job, write, workers):
    with pytest.warns(match="as a stream"):
        assert not reading_with(lambda n: write(torch.rand(2), f"cached{n}"), workers).usual
    assert not list(Path().glob("cached*"))


def test_reading_ahead_removes_no_file(job):
    Path("queued").touch()
    with pytest.warns(match="Read-only file system: 'queued'"):
        reading_with(lambda _: os.remove("queued"), 1)
    assert Path("queued").exists()


@pytest.mark.parametrize("workers", [0, 1])
def test_reading_ahead_reaches_no_server(job, workers):
    with socket.create_server(("127.0.0.1", 0)) as server:
        with pytest.warns(match="as a stream"):
            reading_with(lambda _: socket.create_connection(server.getsockname()), workers)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_database_and_a_temporary_file_can_be_used_while_reading_ahead(job, workers):
    def work(_):
        with (
            contextlib.closing(sqlite3.connect("data")) as data,
            tempfile.NamedTemporaryFile() as file,
        ):
            file.write(data.execute("select * from rows").fetchone()[0].encode())

    with contextlib.closing(sqlite3.connect("data")) as data:
        data.executescript("create table rows (text); insert into rows values ('one');")
    assert reading_with(work, workers).usual


def test_workers_that_the_job_has_started_in_its_own_way_are_no_obstacle(job):
    options = {"num_workers": 1, "multiprocessing_context": "forkserver"}
    loader = torch.utils.data.DataLoader(torch.ones(8, 2), 4, **options)
    torch.multiprocessing.set_sharing_strategy("file_system")
    try:
        assert len(list(torch.utils.data.DataLoader(loader.dataset, 4, num_workers=1))) == 2
        assert source_of(loader).usual
    finally:
        torch.multiprocessing.set_sharing_strategy("file_descriptor")


@pytest.mark.parametrize(
    ("work", "cause"),
    [(threading.Event().wait, "gave nothing for 1 s"), (lambda: os._exit(1), "the process died")],
    ids=["waits for a thread", "dies"],
)
def test_a_reader_that_hangs_or_dies_is_reported(job, monkeypatch, work, cause):
    apart = importlib.import_module("megaaot._frameworks.apart")
    monkeypatch.setattr(apart, "PATIENCE", 1 if "nothing" in cause else 60)
    with pytest.raises(apart.ApartError, match=cause):
        list(apart.apart(work))


def test_an_evaluation_on_a_random_subset_gets_the_subsets_that_it_would(job):
    class Sampler(transformers.Trainer):
        def get_eval_dataloader(self, eval_dataset=None):
            chosen = torch.randperm(8)[:4].tolist()
            return super().get_eval_dataloader([self.eval_dataset[n] for n in chosen])

    agree(job, kind_of_trainer=Sampler, **QUICK | {"eval_strategy": "steps"})


@pytest.mark.filterwarnings("error:megaaot")
def test_evaluations_hooks_are_called_no_more_often_than_plainly(job):
    class Drawing(transformers.Trainer):
        def get_eval_dataloader(self, eval_dataset=None):
            draws[-1].append(draw())
            return super().get_eval_dataloader(eval_dataset)

        def prediction_step(self, model, inputs, *args, **kwargs):
            draws[-1].append(draw() + torch.ones((), device=self.args.device).item())
            with torch.inference_mode(), torch.autocast(self.args.device.type, torch.bfloat16):
                return super().prediction_step(model, inputs, *args, **kwargs)

    draws, settings = [], QUICK | {"eval_strategy": "steps", "kind_of_trainer": Drawing}
    for is_recorded, on_miss in [(False, None), (True, "record"), (True, "error")]:
        draw = hidden_generator(None)
        draws.append([])
        # The recording run ends before its first evaluation, so the last has only what it foresaw.
        more = {"max_steps": 1, "eval_delay": 9} if on_miss == "record" else {}
        trained(job, is_recorded, options={"on_miss": on_miss}, **settings | more)
    assert draws[0] and not draws[1] and draws[2] == draws[0]


def test_a_forked_process_draws_what_the_job_would(job):
    apart = importlib.import_module("megaaot._frameworks.apart")
    assert list(apart.apart(lambda: [random.random()])) == [random.random()]


def test_an_evaluation_that_wasnt_foreseen_runs_plainly(job):
    class Writer(transformers.Trainer):
        def prediction_step(self, *args, **kwargs):
            Path("last").write_text("evaluating")
            return super().prediction_step(*args, **kwargs)

    class Shortener(transformers.Trainer):
        def prediction_step(self, model, inputs, *args, **kwargs):
            rows = 3 if self.state.global_step > 1 else None
            inputs = {name: one[:rows] for name, one in inputs.items()}
            return super().prediction_step(model, inputs, *args, **kwargs)

    settings = QUICK | {"eval_strategy": "steps"}
    with pytest.warns(UserWarning, match="prediction_step can't be run on the host"):
        agree(job, kind_of_trainer=Writer, **settings)
    trained(job, True, kind_of_trainer=Shortener, max_steps=1, **settings)
    with pytest.warns(UserWarning, match="this evaluation runs plainly.*wanted 3"):
        agree(job, options={"on_miss": "error"}, kind_of_trainer=Shortener, **settings)


def test_a_hook_that_runs_ahead_gets_the_host_for_the_gpu(job):
    batch = torch.ones(2)
    with importlib.import_module("megaaot._frameworks.on_host").HostForGpu():
        moved = [batch.to("cuda:1"), batch.to(device=torch.device("cuda")), batch.cuda()]
        moved.append(torch.ones(2, device="cuda"))
    assert all(one.device.type == "cpu" and one is not batch and one.equal(batch) for one in moved)


def test_batches_that_are_joined_end_to_end_cant_be_foreseen(job, adapter):
    def join(trainer):
        trainer.data_collator = transformers.DataCollatorWithFlattening()

    with pytest.MonkeyPatch.context() as patch:
        Path("keys").touch()
        patch.setenv("MEGAAOT_KEY_LOG", str(Path("keys").absolute()))
        with pytest.raises(adapter.UsageError, match="pack or pad each batch to one shape"):
            trained(job, True, join, **QUICK)


@pytest.mark.parametrize("is_crowded", [False, True])
def test_garbage_is_collected_first_only_if_the_gpu_may_hold_some(job, monkeypatch, is_crowded):
    class BegunError(Exception):
        pass

    class Stopper(transformers.Trainer):
        def get_train_dataloader(self):
            raise BegunError

    trainer, collections = job.make_trainer("ours", kind_of_trainer=Stopper, **QUICK), []
    monkeypatch.setattr(
        torch.cuda, "mem_get_info", lambda: ((79 - 20 * is_crowded) << 30, 80 << 30)
    )
    monkeypatch.setattr(gc, "collect", lambda: collections.append(True))
    trainer.accelerator.step = 5
    with pytest.raises(BegunError):
        job.megaaot.transformers.enable(trainer).train()
    assert (len(collections), trainer.accelerator.step) == (is_crowded, 0)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_collector_is_left_as_it_was(job, is_frozen):
    loading, thresholds = job.megaaot._frameworks.collector.loading, gc.get_threshold()
    with contextlib.ExitStack() as undo:
        if is_frozen:
            gc.freeze()
            undo.callback(gc.unfreeze)
        with loading():
            assert gc.get_threshold() != thresholds
        assert (gc.get_threshold(), gc.get_freeze_count() > 10_000) == (thresholds, is_frozen)


def test_data_of_one_length_is_not_padded(job):
    def cut(trainer):
        rows = ((one["input_ids"] * 4)[:20] for one in trainer.train_dataset)
        trainer.train_dataset = [{"input_ids": row, "labels": row} for row in rows]

    agree(job, cut, kind_of_trainer=Distiller, **QUICK)


def test_an_encoder_and_a_decoder_are_each_padded(job):
    def translate(trainer):
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(
            vocab_size=job.VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0, **sizes
        )
        model = transformers.T5ForConditionalGeneration(config)
        sets = {"train_dataset": trainer.train_dataset, "eval_dataset": trainer.eval_dataset}
        for one in (*sets["train_dataset"], *sets["eval_dataset"]):
            one["labels"] = one["labels"][: 1 + len(one["labels"]) // 2]

        def sizes_of(found):
            return {f"size{n}": float(abs(one).sum()) for n, one in enumerate(found.predictions)}

        trainer.__init__(model, trainer.args, job.collate, **sets, compute_metrics=sizes_of)

    logs = agree(job, translate, **QUICK | {"eval_strategy": "steps"})["logs"]
    assert any("eval_size1" in one for one in logs)


class Annealer(transformers.Trainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) / (1 + self.state.global_step)


class Peeker(transformers.Trainer):
    def compute_loss(self, *args, **kwargs):
        loss = super().compute_loss(*args, **kwargs)
        self.last_loss = loss.item()
        return loss


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"auto_find_batch_size": True}, {}, "with auto_find_batch_size; set the batch size"),
        ({"debug": "underflow_overflow"}, {}, "underflow_overflow'; turn it off"),
        ({}, {"lenghts": [64]}, "there is no option 'lenghts'"),
        ({}, {"lengths": 64}, r"takes a list such as \[128, 512\]"),
        ({}, {"lengths": [8]}, "longest of `lengths` is 8; add a longer one"),
        ({"kind_of_trainer": Annealer}, {}, r"reads state\.global_step"),
        ({"kind_of_trainer": Peeker}, {}, r"loss\.item\(\)"),
        ({"neftune_noise_alpha": 500}, {}, "megaaot won't pad it"),
    ],
    ids=lambda one: one[:20] if isinstance(one, str) else "",
)
def test_what_cant_be_served_is_refused_before_any_weight_changes(
    job, adapter, settings, options, message
):
    trainer = job.make_trainer("ours", **QUICK | settings)
    before = {name: one.clone() for name, one in trainer.model.state_dict().items()}
    with pytest.raises(adapter.UsageError, match=message):
        job.megaaot.transformers.enable(trainer, **options).train()
    torch.testing.assert_close(trainer.model.state_dict(), before, rtol=0, atol=0)
    assert not {"training_step", "prediction_step"} & vars(trainer).keys()


def test_a_job_that_may_not_record_finds_its_misses_before_its_first_step(job, adapter):
    def lengthen_one(trainer):
        row = [1] * 70
        trainer.train_dataset[-1] = {"input_ids": row, "labels": row}

    settings = QUICK | {"train_sampling_strategy": "sequential"}
    trained(job, True, **settings)
    strict = functools.partial(job.megaaot.transformers.enable, on_miss="error")
    for change, more, missing in [
        (lengthen_one, {}, r"input_ids\.1 \(wanted 128"),
        (None, {"examples": 18}, r"input_ids\.0 \(wanted 2"),
        (None, {"eval_strategy": "epoch"}, r"evaluate.*evaluation=False"),
    ]:
        gc.collect()
        trainer = job.make_trainer("ours", **settings | more)
        if change:
            change(trainer)
        with pytest.raises(adapter.MissError, match=missing):
            strict(trainer).train()
        assert trainer.state.global_step == 0


def test_a_stream_needs_its_lengths_named_to_be_recorded_ahead(job, adapter, monkeypatch, tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(job.make_examples(16, 60, "llama"))

    def stream(trainer):
        trainer.train_dataset = Stream()

    settings = QUICK | {"max_steps": 2}
    with monkeypatch.context() as patch:
        (tmp_path / "keys").touch()
        patch.setenv("MEGAAOT_KEY_LOG", str(tmp_path / "keys"))
        with pytest.raises(adapter.UsageError, match=r"a stream's batches.*lengths=\["):
            trained(job, True, stream, **settings)
        trained(job, True, stream, {"lengths": [60]}, **settings)
    agree(job, stream, {"lengths": [60], "on_miss": "error"}, **settings)


def test_other_data_is_evaluated_plainly_in_and_after_training(job):
    class Predictor(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            seen.append(
                self.trainer.predict(job.make_examples(3, 90, "llama")).metrics["test_loss"]
            )

    def add(trainer):
        trainer.add_callback(callback := Predictor())
        callback.trainer = trainer

    seen, settings = [], QUICK | {"eval_strategy": "steps"}
    trained(job, True, **settings)
    for is_recorded in (False, True):
        trainer = trained(job, is_recorded, add, {"on_miss": "error"}, **settings)
        seen.append(trainer.evaluate()["eval_loss"])
    assert seen[3:] == pytest.approx(seen[:3], rel=1e-4)


def test_steady_steps_dont_read_their_keys_again(job, monkeypatch):
    reading, taken = importlib.import_module("megaaot.torch._key.reading"), []

    class Counter(transformers.TrainerCallback):
        def on_step_end(self, _, state, *__, **___):
            if state.global_step == 6:
                take = reading.take
                monkeypatch.setattr(reading, "take", lambda *args: taken.append(1) or take(*args))

    trainer = trained(
        job, True, lambda one: one.add_callback(Counter), num_train_epochs=4, bf16=True
    )
    assert trainer.state.global_step == 12 and not taken
