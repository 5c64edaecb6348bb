"""Lightning logs and learns the same from recordings as it does plainly.

The cases run on a GPU and on the simulated one. Each needs the fixture `adapter`.
"""

import dataclasses
import gc
import importlib
import itertools
import os
import pickle
from unittest import mock

import lightning
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
import transformers
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# One shape of batch, and no validation, for the cases that are about something else.
QUICK = {"limit_val_batches": 0, "accumulate_grad_batches": 1, "count": 16}
CLOSE = {"rtol": 1e-3, "atol": 2e-5}


@pytest.fixture
def script(adapter, tmp_path, monkeypatch):
    """lightning_job.py. Each case has a cache of its own, so that it records."""
    monkeypatch.setenv("MEGAAOT_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("lightning_job")


def fitted(script, options, make=None, more=tuple, resume=None, count=22, data=None, **settings):
    """With None for its `options`, the run is plain. `more` makes other callbacks."""
    gc.collect()
    lightning.seed_everything(0, verbose=False)
    ours = [] if options is None else [script.megaaot.lightning.Callback(**options)]
    settings = {key: one() if key == "plugins" else one for key, one in settings.items()}
    trainer = script.make_trainer("ours" if ours else "plain", [*ours, *more()], **settings)
    loaders = data() if data else (script.make_loader(count, shuffle=True), script.make_loader(10))
    trainer.fit((make or script.Classifier)(), *loaders, ckpt_path=resume)
    return trainer


def agree_with_lightning(script, make=None, options=None, tolerances=CLOSE, **settings):
    plain, ours = (
        script.outcome(fitted(script, one, make, **settings)) for one in (None, options or {})
    )
    torch.testing.assert_close(ours, plain, equal_nan=True, **tolerances)
    return plain


def test_logs_checkpoints_and_a_resume_are_those_of_plain_lightning(script):
    plain = agree_with_lightning(script)
    logged = {key for one in plain["logs"] for key in one}
    assert {"loss_step", "loss_epoch", "accuracy", "norm", "right", "worst"} <= logged
    assert plain["steps"] == 6
    saved = [torch.load(f"{name}/epoch=0.ckpt", weights_only=False) for name in ("plain", "ours")]
    assert saved[1]["loops"] == saved[0]["loops"]
    assert saved[1]["lr_schedulers"] == saved[0]["lr_schedulers"]
    tensors = [(one["state_dict"], one["optimizer_states"][0]["state"]) for one in saved]
    torch.testing.assert_close(tensors[1], tensors[0], **CLOSE)
    # Each resumes from the other's.
    resumed = [
        script.outcome(fitted(script, options, resume=f"{folder}/epoch=0.ckpt"))
        for options, folder in [(None, "ours"), ({}, "plain")]
    ]
    torch.testing.assert_close(resumed[1], resumed[0], **CLOSE)


def test_a_hit_never_calls_the_steps_or_the_optimizer(script, capsys):
    class Loud(script.Classifier):
        def __init__(self):
            super().__init__()
            self.network.register_forward_hook(lambda *_: print("plain work"))

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
            optimizer.register_step_post_hook(lambda *_: print("plain work"))
            return optimizer

    for is_miss in (True, False):
        fitted(script, {}, Loud, **QUICK | {"limit_val_batches": 2, "max_epochs": 1})
        assert ("plain work" in capsys.readouterr().out) == is_miss


def test_hooks_run_in_their_places(script):
    class Hooked(script.Classifier):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(()))

        def training_step(self, batch, batch_idx):
            loss = F.cross_entropy(self.network(batch[0]), batch[1])
            self.log_dict({"before": loss, "rate": self.optimizers().param_groups[0]["lr"]})
            loss += 1
            return {"loss": loss, "right": self.accuracy(self.network(batch[0]), batch[1])}

        def on_before_zero_grad(self, optimizer):
            self.total += sum(p.grad.sum() for p in self.parameters() if p.grad is not None)

        def on_after_backward(self):
            self.network[0].weight.grad[0] = 0

        def on_train_batch_end(self, outputs, *_):
            self.log_dict({"ended": outputs["loss"], "returned": outputs["right"]})

        def configure_gradient_clipping(self, optimizer, **_):
            self.clip_gradients(self.optimizers(), 0.01, "value")

    class Listener(lightning.Callback):
        def on_before_backward(self, trainer, module, loss):
            self.log("scaled", loss)

    settings = QUICK | {"accumulate_grad_batches": 2, "gradient_clip_val": None}
    plain = agree_with_lightning(script, Hooked, more=lambda: [Listener()], **settings)
    assert plain["weights"]["total"] != 0
    assert {"before", "scaled", "ended", "returned"} <= {
        key for one in plain["logs"] for key in one
    }


def test_a_step_may_choose_by_the_batchs_number(script, monkeypatch):
    class Periodic(script.Classifier):
        def training_step(self, batch, batch_idx):
            assert isinstance(batch_idx, int)
            loss = super().training_step(batch, batch_idx)
            if (batch_idx + 1) % 2 == 0:
                self.log("odd", loss)
                return loss * 2
            return None if batch_idx == 2 else loss

    if DEVICE == "cpu":
        on_host = importlib.import_module("simulated_gpu").on_host
        module = importlib.import_module("megaaot._frameworks.lightning.steps")
        made = module._on_host
        monkeypatch.setattr(module, "_on_host", lambda numbers: [*map(on_host, made(numbers))])
    monkeypatch.delattr(script.Classifier, "on_before_optimizer_step")
    logs = agree_with_lightning(script, Periodic, **QUICK)["logs"]
    assert any("odd" in one for one in logs)


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_scaler_skips_the_steps_that_it_would(script, is_fused):
    class Scaled(script.Classifier):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * 64

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-2, eps=1e-4, fused=is_fused)

    def precision():
        scaler = torch.GradScaler(DEVICE, 2.0**126, 2.0, 2.0**-62, growth_interval=3)
        return [MixedPrecision("16-mixed", DEVICE, scaler)]

    settings = QUICK | {"plugins": precision, "gradient_clip_val": None if is_fused else 0.5}
    roughly = {"rtol": 2e-2, "atol": 2e-3}
    logs = agree_with_lightning(script, Scaled, tolerances=roughly, **settings)["logs"]
    is_finite = [one["norm"] < torch.inf for one in logs if "norm" in one]
    assert not is_finite[0] and is_finite[-1]


def test_a_collection_of_metrics_and_several_loaders(script):
    class Several(script.Classifier):
        def __init__(self):
            super().__init__()
            kinds = (torchmetrics.Accuracy, torchmetrics.F1Score, torchmetrics.AUROC)
            self.all = torchmetrics.MetricCollection(
                [k("multiclass", num_classes=5) for k in kinds]
            )

        def validation_step(self, batch, batch_idx, dataloader_idx):
            logits = self.network(batch[0])
            self.log_dict(self.all(logits, batch[1]))
            self.losses.append(logits.sum() * (1 + dataloader_idx))

        def on_validation_epoch_end(self):
            super().on_validation_epoch_end()
            self.log_dict(self.all.compute())
            self.all.reset()

    def data():
        return script.make_loader(8), [script.make_loader(8), script.make_loader(4)]

    settings = QUICK | {"limit_val_batches": 1.0, "precision": "bf16-mixed"}
    agree_with_lightning(script, Several, data=data, **settings)


def test_text_is_padded_and_its_results_are_cut_back(script):
    text = importlib.import_module("trainer_job")

    class Language(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**text.SIZES))
            self.kept = []

        def training_step(self, batch):
            return self.model(**batch, use_cache=False).loss

        def validation_step(self, batch):
            logits = self.model(**batch, use_cache=False).logits
            self.kept.append(logits)
            return logits

        def on_validation_batch_end(self, logits, *_):
            self.log("size", logits.abs().sum(), batch_size=1)
            self.log("kept", self.kept.pop().abs().sum(), batch_size=1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def data():
        sets = (text.make_examples(count, 60, "llama") for count in (32, 8))
        return [torch.utils.data.DataLoader(one, 4, collate_fn=text.collate) for one in sets]

    settings = QUICK | {"limit_val_batches": 1.0, "max_epochs": 1}
    agree_with_lightning(script, Language, data=data, **settings)
    fitted(script, {"on_miss": "error"}, Language, data=data, **settings)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda self, loss: loss * (self.global_step + 1), "reads self.global_step"),
        (lambda self, loss: loss * self.accuracy.compute(), "use torchmetrics.functional"),
        (lambda self, loss: loss + self.accuracy.tp.sum(), "use torchmetrics.functional"),
        (lambda self, loss: self.log("it", self.accuracy.tp) or loss, "a metric's value or state"),
        (lambda self, loss: loss + torch.cat(self.losses), r"pass list\(\.\.\.\) of it"),
        (lambda self, loss: self.log("it", loss.item()) or loss, r"loss\.item\(\)"),
        (
            lambda self, loss: self.losses.append(loss) or loss / len(self.losses),
            "reads self.losses after adding to it",
        ),
    ],
    ids=["count", "metric", "state", "logged state", "cat", "item", "list"],
)
def test_a_step_that_cant_be_served_is_refused_before_it_trains(script, adapter, change, message):
    class Changed(script.Classifier):
        def training_step(self, batch, batch_idx):
            return change(self, F.cross_entropy(self.network(batch[0]), batch[1]))

    module = Changed()
    before = {name: one.clone() for name, one in module.state_dict().items()}
    with pytest.raises(adapter.UsageError, match=message):
        fitted(script, {}, lambda: module, **QUICK)
    torch.testing.assert_close(module.cpu().state_dict(), before, rtol=0, atol=0)
    assert not {"log", "backward"} & vars(module).keys() and module.losses == []


def test_a_run_that_cant_be_served_is_refused_with_its_cure(script, adapter):
    class Manual(script.Classifier):
        automatic_optimization = False

    with pytest.raises(adapter.UsageError, match="manual optimization; leave this callback out"):
        fitted(script, {}, Manual, **QUICK | {"gradient_clip_val": None})
    with pytest.raises(adapter.UsageError, match="detect_anomaly; turn it off"):
        fitted(script, {}, **QUICK, detect_anomaly=True)


def test_a_step_may_read_what_changes_with_each_epoch_if_it_may_record(script, adapter):
    class Reader(script.Classifier):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.network(batch[0]), batch[1]) / (1 + self.current_epoch)

    agree_with_lightning(script, Reader, **QUICK | {"count": 8, "max_epochs": 5})
    with pytest.raises(adapter.UsageError, match=r"reads self\.current_epoch"):
        fitted(script, {"on_miss": "error"}, Reader, **QUICK | {"count": 8})


def test_a_name_in_each_example_is_refused_at_the_start_unless_a_hook_drops_it(script, adapter):
    def data():
        examples = script.make_loader(16).dataset
        named = [(*one, f"{number}.png") for number, one in enumerate(examples)]
        return [torch.utils.data.DataLoader(named, 4)]

    class Dropper(script.Classifier):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch[:2]

    module = script.Classifier()
    before = {name: one.clone() for name, one in module.state_dict().items()}
    with pytest.raises(adapter.UsageError, match=r"batch\.2\.0 is a str that differs"):
        fitted(script, {}, lambda: module, data=data, **QUICK)
    torch.testing.assert_close(module.cpu().state_dict(), before, rtol=0, atol=0)
    agree_with_lightning(script, Dropper, data=data, **QUICK)


def fitted_under_ddp(*args):
    """On one rank, in this process."""
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        try:
            return fitted(*args, **QUICK, strategy=DDPStrategy(process_group_backend="gloo"))
        finally:
            torch.distributed.destroy_process_group()


def test_a_forward_hook_that_only_ddp_would_run_is_refused(script, adapter):
    module = script.Classifier()
    module.register_forward_hook(lambda _, __, loss: 2 * loss)
    with pytest.raises(adapter.UsageError, match="forward hooks on the LightningModule itself"):
        fitted_under_ddp(script, {}, lambda: module)


def test_ddp_waits_for_a_slow_launch(script):
    """Lightning gives DDP a stream of its own. Nothing here has the host wait for the launch."""

    class Slow(script.Classifier):
        def training_step(self, batch, batch_idx):
            square = batch[0].new_ones((8192 if DEVICE == "cuda" else 8,) * 2)
            return F.cross_entropy(self.network(batch[0] + 0 * (square @ square).mean()), batch[1])

    plain, ours = (script.outcome(fitted_under_ddp(script, one, Slow)) for one in (None, {}))
    torch.testing.assert_close(ours, plain, **CLOSE)


def test_a_validation_that_cant_be_recorded_may_run_plainly(script, adapter):
    class Peeker(script.Classifier):
        def validation_step(self, batch, batch_idx):
            self.losses.append(torch.tensor(self.network(batch[0]).sum().item()))

    settings = QUICK | {"limit_val_batches": 2, "num_sanity_val_steps": 0}
    with pytest.raises(adapter.UsageError, match="pass evaluation=False"):
        fitted(script, {}, Peeker, check_val_every_n_epoch=100, **settings)
    agree_with_lightning(script, Peeker, {"evaluation": False}, **settings)


def test_a_job_that_may_not_record_finds_its_misses_before_its_first_step(script, adapter):
    class Counter(lightning.Callback):
        def on_train_batch_end(self, *_):
            pytest.fail("it has begun to train")

    fitted(script, {}, **QUICK)
    for more, missing in [
        ({"count": 18}, r"batch\.0\.0 \(wanted 2"),
        ({"limit_val_batches": 2, "num_sanity_val_steps": 0}, "evaluate"),
    ]:
        with pytest.raises(adapter.MissError, match=missing):
            fitted(script, {"on_miss": "error"}, more=lambda: [Counter()], **QUICK | more)


def test_the_callback_can_be_sent_to_a_spawned_rank(script, adapter):
    callback = script.megaaot.lightning.Callback(name="sent", on_miss="error")
    with pytest.raises(adapter.MissError, match=r"'sent\.train'"):
        fitted(script, None, more=lambda: [pickle.loads(pickle.dumps(callback))], **QUICK)


def test_steady_steps_dont_read_their_keys_again(script, monkeypatch):
    reading, taken = importlib.import_module("megaaot.torch._key.reading"), []

    class Counter(lightning.Callback):
        def on_train_epoch_start(self, trainer, _):
            if trainer.current_epoch == 2:
                take = reading.take
                monkeypatch.setattr(reading, "take", lambda *args: taken.append(1) or take(*args))

    assert fitted(script, {}, more=lambda: [Counter()], max_epochs=4).global_step == 12
    assert not taken


def test_a_dataset_that_workers_read_is_never_read_by_the_trainers_own_process(script):
    class InWorkers(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            assert torch.utils.data.get_worker_info()
            return super().__getitem__(index)

    def data():
        dataset = InWorkers(*script.make_loader(8).dataset.tensors)
        return [
            torch.utils.data.DataLoader(dataset, 4, num_workers=1, multiprocessing_context="fork")
        ]

    agree_with_lightning(script, data=data, **QUICK)


def test_lists_may_be_made_in_a_hook_compared_and_replaced(script):
    class Lists(script.Classifier):
        def __init__(self):
            super().__init__()
            self.carried, self.skipped = [], []

        def training_step(self, batch, batch_idx):
            logits = self.network(batch[0]) * (2 if self.skipped == [] else 1)
            loss = F.cross_entropy(logits + sum(self.carried), batch[1])
            self.carried = [logits.detach()]
            return loss

        def on_validation_epoch_start(self):
            self.made = []

        def validation_step(self, batch, batch_idx):
            if batch_idx & 1:
                self.losses = []
            self.made += [{"sum": self.network(batch[0]).sum(), "index": batch_idx}]
            return {"index": batch_idx}

        def on_validation_batch_end(self, output, *_):
            self.losses.append(output["index"])

        def on_validation_epoch_end(self):
            self.log("made", sum(one["sum"] * (1 + one["index"]) for one in self.made))
            self.log("kept", float(sum(self.losses) + 10 * len(self.losses)))

    def data():
        return script.make_loader(8), script.make_loader(12)

    settings = QUICK | {"limit_val_batches": 1.0, "num_sanity_val_steps": 0}
    agree_with_lightning(script, Lists, data=data, **settings)


def test_the_rate_and_a_metric_outside_autocast_are_logged_as_they_would_be(script):
    class Product(torchmetrics.SumMetric):
        def update(self, matrix):
            super().update((matrix @ matrix.T).sum())

    class Logging(script.Classifier):
        def __init__(self):
            super().__init__()
            self.product = Product()

        def training_step(self, batch, batch_idx):
            self.log("rate", self.lr_schedulers().get_last_lr()[0])
            self.log("same", self.optimizers().optimizer.param_groups[0]["lr"])
            with torch.autocast(DEVICE, enabled=False):
                self.log("product", self.product(batch[0].flatten(1)))
            return F.cross_entropy(self.network(batch[0]), batch[1])

    close = {"rtol": 1e-4, "atol": 1e-5}
    plain, ours = (
        fitted(script, one, Logging, **QUICK, precision="bf16-mixed").logger.logs
        for one in (None, {})
    )
    for name in ("rate", "same", "product"):
        torch.testing.assert_close(
            *([log[name] for log in logs if name in log] for logs in (ours, plain)), **close
        )


def test_reading_ahead_leaves_the_users_generators_and_counts_as_they_were(script):
    class Noisy(torch.utils.data.Dataset):
        def __init__(self):
            self.inner, self.place = script.make_loader(8).dataset, 0
            self.transforms = [{"noise": torch.Generator().manual_seed(1)}]

        def __len__(self):
            return 8

        def __getitem__(self, _):
            self.place = (self.place + 3) % 7
            image, label = self.inner[self.place]
            return image + torch.randn(image.shape, generator=self.transforms[0]["noise"]), label

    class Lazy(script.Classifier):
        moved = 0

        def on_after_batch_transfer(self, batch, _):
            self.moved += 1
            return [batch[0] + self.moved / 100, batch[1]]

        def train_dataloader(self):
            return torch.utils.data.DataLoader(Noisy(), 4, shuffle=True)

        def val_dataloader(self):
            part, _ = torch.utils.data.random_split(script.make_loader(12).dataset, [4, 8])
            return torch.utils.data.DataLoader(part, 4)

    settings = {"limit_val_batches": 1.0, "num_sanity_val_steps": 0, "check_val_every_n_epoch": 2}
    agree_with_lightning(script, Lazy, data=tuple, max_epochs=3, **QUICK | settings)


def as_in_ci(monkeypatch, tmp_path):
    (tmp_path / "keys").touch()
    monkeypatch.setenv("MEGAAOT_KEY_LOG", str(tmp_path / "keys"))


VALIDATED = QUICK | {"limit_val_batches": 1.0, "num_sanity_val_steps": 0}


def test_a_transfer_hook_is_run_ahead_in_another_process(script, monkeypatch, tmp_path):
    """Its count stands for an extension's generator, which nothing can put back. Its effect shows
    only now and then."""

    class Noisy(script.Classifier):
        def __init__(self):
            super().__init__()
            self.draw = itertools.count(1).__next__
            self.register_buffer("mean", torch.full((3, 1, 1), 0.5))

        def on_after_batch_transfer(self, batch, _):
            noise = torch.full((), float(self.draw() % 13 == 0), device=self.device)
            return [(batch[0] - self.mean + noise)[:, :, 1:, 1:], batch[1]]

    settings = VALIDATED | {"count": 18}
    with monkeypatch.context() as patch:
        as_in_ci(patch, tmp_path)
        fitted(script, {}, Noisy, max_steps=1, **settings)
    agree_with_lightning(script, Noisy, {"on_miss": "error"}, **settings)


def test_val_dataloader_is_run_ahead_in_another_process(script, monkeypatch, tmp_path):
    class Lazy(script.Classifier):
        def __init__(self):
            super().__init__()
            self.draw = itertools.count(0).__next__

        def val_dataloader(self):
            return script.make_loader(10 + 4 * self.draw())

    class Writer(script.Classifier):
        def val_dataloader(self):
            (tmp_path / "index").write_text("made")
            return script.make_loader(11)

    # Lightning then asks for the loader only as the second epoch ends.
    settings = VALIDATED | {"check_val_every_n_epoch": 2, "data": lambda: [script.make_loader(16)]}
    with monkeypatch.context() as patch:
        as_in_ci(patch, tmp_path)
        fitted(script, {}, Lazy, max_steps=1, **settings)
    agree_with_lightning(script, Lazy, {"on_miss": "error"}, **settings)
    fitted(script, {}, Writer, **settings | {"limit_val_batches": 0})
    with pytest.warns(UserWarning, match="can't be read ahead.*counts as a stream"):
        agree_with_lightning(script, Writer, {"on_miss": "error"}, **settings)


@dataclasses.dataclass(frozen=True)
class Labelled:
    images: torch.Tensor
    labels: torch.Tensor


def test_a_batch_that_only_the_users_hook_can_move_is_foreseen(script, monkeypatch, tmp_path):
    class Mover(script.Classifier):
        def transfer_batch_to_device(self, batch, device, _):
            return Labelled(*(one.to(device) for one in batch))

        def training_step(self, batch, batch_idx):
            return super().training_step([batch.images, batch.labels], batch_idx)

    settings = QUICK | {"count": 18}
    with monkeypatch.context() as patch:
        as_in_ci(patch, tmp_path)
        fitted(script, {}, Mover, max_steps=1, **settings)
    agree_with_lightning(script, Mover, {"on_miss": "error"}, **settings)


def test_a_transfer_hook_that_cant_run_apart_makes_streams(script, adapter, monkeypatch, tmp_path):
    class Writer(script.Classifier):
        def on_before_batch_transfer(self, batch, _):
            with (tmp_path / "log").open("a") as log:
                log.write(".")
            return batch

    with pytest.warns(UserWarning, match="hooks for a loader's transfer.*counts as a stream"):
        agree_with_lightning(script, Writer, **VALIDATED)
    runs, epochs, batches = 2, 2, 4 + 3
    assert len((tmp_path / "log").read_text()) == runs * epochs * batches
    # The same if Lightning takes up the loader only later, in a job that may not record.
    with pytest.warns(UserWarning, match="counts as a stream"):
        late = VALIDATED | {"check_val_every_n_epoch": 2}
        late["data"] = lambda: map(script.make_loader, (16, 12))
        assert fitted(script, {"on_miss": "error"}, Writer, **late).current_epoch == epochs
    as_in_ci(monkeypatch, tmp_path)
    with pytest.raises(adapter.UsageError, match=r"in the dataset or in the step.*drop_last"):
        fitted(script, {}, Writer, **QUICK | {"count": 18})


def test_ci_foresees_the_last_batch_and_a_schedule_of_accumulation(script, monkeypatch, tmp_path):
    class Last(script.Classifier):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (1 + self.trainer.is_last_batch)

    def more():
        return [lightning.pytorch.callbacks.GradientAccumulationScheduler({1: 2})]

    with monkeypatch.context() as patch:
        as_in_ci(patch, tmp_path)
        fitted(script, {}, Last, more, max_steps=1, **QUICK)
    agree_with_lightning(script, Last, {"on_miss": "error"}, more=more, **QUICK)


def test_what_would_run_out_of_order_or_miss_later_is_refused(
    script, adapter, monkeypatch, tmp_path
):
    class Early(script.Classifier):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            optimizer.register_step_pre_hook(lambda *_: None)
            return optimizer

    class Both(script.Classifier):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch["a"], batch_idx)

    with pytest.raises(adapter.UsageError, match="step pre-hooks before the forward pass"):
        fitted(script, {}, Early, **QUICK)
    as_in_ci(monkeypatch, tmp_path)
    with pytest.raises(adapter.UsageError, match="give each loader drop_last=True"):
        fitted(script, {}, Both, data=lambda: [dict.fromkeys("ab", script.make_loader(6))], **QUICK)
