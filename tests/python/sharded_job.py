"""One rank of a job that trains under each layout that is named, as megaaot and plainly.

Under `megaaot record` it takes one step of each. Otherwise it compares the losses and the final
weights with the plain run's, and resumes each run from the other's checkpoint.
"""

import contextlib
import functools
import importlib
import os
import sys
from pathlib import Path

import megaaot.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.nn.functional as exchange
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn.parallel import DistributedDataParallel

sys.path.append(str(Path(__file__).absolute().parents[2] / "examples/pytorch"))
example = importlib.import_module("train_sharded")

HAS_GPU, DEVICE = torch.cuda.is_available(), example.DEVICE
STEPS = 20 if HAS_GPU else 4
WORDS, WIDTH, LENGTH, ROWS = 64, 32, 8, 4
RATE = 2**-7  # a graph reads it as a 32-bit number, which holds this one exactly
BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


def mesh_of(**sizes):
    return init_device_mesh(DEVICE, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def llama(**settings):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "vocab_size": WORDS}
    usual = {"num_hidden_layers": 2, "num_attention_heads": 4, "attention_dropout": 0.1}
    config = transformers.LlamaConfig(**sizes | usual | settings)
    return transformers.LlamaForCausalLM(config).to(DEVICE)


def with_dropout(model):
    """Under sequence parallelism this dropout is a DTensor's."""
    for layer in model.model.layers:
        layer.mlp = nn.Sequential(layer.mlp, nn.Dropout(0.1))
    return model


class Experts(nn.Module):
    """Each rank has two experts. Each takes a fixed number of the tokens of every rank."""

    def __init__(self, mesh):
        super().__init__()
        self.group, count = mesh.get_group(), 2 * mesh.size()
        self.router = nn.Linear(WIDTH, count)
        weights = torch.randn(count, WIDTH, WIDTH, device=DEVICE) / 8
        self.weights = nn.Parameter(
            distribute_tensor(weights, mesh, [Shard(0)], src_data_rank=None)
        )

    def forward(self, hidden):
        tokens, size = hidden.flatten(0, 1), self.group.size()
        gates, chosen = self.router(tokens).softmax(-1).t().topk(LENGTH)
        # A product picks the tokens, since adding by index has no fixed order on a GPU.
        picks = (chosen[..., None] == torch.arange(len(tokens), device=DEVICE)).float()
        sent = picks @ tokens
        got = exchange.all_to_all_single(torch.empty_like(sent), sent, group=self.group)
        done = (got.view(size, 2, LENGTH, WIDTH) @ self.weights.to_local()).relu().flatten(0, 1)
        back = exchange.all_to_all_single(torch.empty_like(done), done, group=self.group)
        return (picks.transpose(1, 2) @ (back * gates[..., None])).sum(0).view_as(hidden)


# Each layout gives a model, and the number of this rank's stream of data.


def fsdp(**options):
    model = with_dropout(llama())
    example.shard(model, mesh_of(data=dist.get_world_size()), **options)
    return model, dist.get_rank()


def hybrid():
    model = with_dropout(llama())
    model.gradient_checkpointing_enable()
    example.shard(model, mesh_of(copies=2, data=2), mp_policy=BF16, reshard_after_forward=False)
    return model, dist.get_rank()


def compiled():
    """The simulated GPU can't draw again inside compiled code, as a checkpoint has to."""
    model = llama(attention_dropout=0.0, attn_implementation="sdpa" if HAS_GPU else "eager")
    model = with_dropout(model) if HAS_GPU else model
    for number, layer in enumerate(model.model.layers):
        backend = "inductor" if HAS_GPU else "aot_eager"
        compile_ = megaaot.torch.compile if number else torch.compile
        model.model.layers[number] = compile_(checkpoint_wrapper(layer), backend=backend)
    example.shard(model, mesh_of(data=dist.get_world_size()), mp_policy=BF16)
    return model, dist.get_rank()


def tensor(is_sharded=False):
    mesh, model = mesh_of(data=dist.get_world_size() // 2, tensor=2), llama()
    example.split_tensors(model, mesh["tensor"])
    with_dropout(model)
    if is_sharded:
        example.shard(model, mesh["data"])
    return model, mesh["data"].get_local_rank()


def ddp():
    model = with_dropout(llama())
    norm = (nn.SyncBatchNorm if HAS_GPU else nn.BatchNorm1d)(LENGTH).to(DEVICE)
    model.model.norm = nn.Sequential(norm, model.model.norm)
    return DistributedDataParallel(model, [0] if HAS_GPU else None), dist.get_rank()


def experts():
    mesh, model = mesh_of(data=dist.get_world_size()), llama()
    for layer in model.model.layers:
        layer.mlp = Experts(mesh).to(DEVICE)
    own = {layer.mlp.weights for layer in model.model.layers}
    fully_shard(with_dropout(model), mesh=mesh, ignored_params=own)
    return model, dist.get_rank()


LAYOUTS = {
    "fsdp": fsdp,
    "hybrid": hybrid,
    "compiled": compiled,
    "tensor": tensor,
    "both": lambda: tensor(is_sharded=True),
    "ddp": ddp,
    "experts": experts,
}


@contextlib.contextmanager
def accumulating(model, is_last):
    if isinstance(model, DistributedDataParallel) and not is_last:
        with model.no_sync():
            yield
        return
    if hasattr(model, "set_requires_gradient_sync"):
        model.set_requires_gradient_sync(is_last)
    yield


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


class Run:
    def __init__(self, layout, is_recorded, seed):
        torch.manual_seed(seed)
        model, self.stream = LAYOUTS[layout]()
        self.model, self.layout = model, layout
        self.optimizer = optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)

        def train(rows):
            total = torch.zeros((), device=DEVICE)
            for number, half in enumerate(rows.chunk(2)):
                with accumulating(model, number == 1), loss_parallel():
                    logits = model(half[:, :-1], use_cache=False).logits.flatten(0, 1).float()
                    loss = nn.functional.cross_entropy(logits, half[:, 1:].flatten())
                    loss.backward()
                total += whole(loss)
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(total)
            return total, norm

        self.train = megaaot.torch.step(train, name=layout) if is_recorded else train

    def steps(self, first, end):
        """Each step's loss and norm. Its data and its seed follow from its number."""
        found = []
        for number in range(first, end):
            picker = torch.Generator().manual_seed(1000 * number + self.stream)
            rows = torch.randint(WORDS, (ROWS, LENGTH + 1), generator=picker).to(DEVICE)
            if number in (0, STEPS // 2):
                torch.manual_seed(number)
            found.append(torch.stack([whole(one).float() for one in self.train(rows)]))
        return torch.stack(found)

    def _state(self):
        return dict(zip("mo", get_state_dict(self.model, self.optimizer), strict=True))

    def save(self, name):
        dcp.save(self._state(), checkpoint_id=f"{self.layout}-{name}")

    def load(self, name):
        dcp.load(state := self._state(), checkpoint_id=f"{self.layout}-{name}")
        set_state_dict(
            self.model, self.optimizer, model_state_dict=state["m"], optim_state_dict=state["o"]
        )

    def finish(self):
        """Takes the second half of the steps."""
        found = self.steps(STEPS // 2, STEPS)
        weights = torch.cat([whole(one).flatten() for one in self.model.parameters()])
        getattr(self.train, "close", bool)()
        return {"later losses": found[:, 0], "later norms": found[:, 1], "weights": weights}


def trained(layout, is_recorded, name):
    run = Run(layout, is_recorded, seed=7)
    early = run.steps(0, STEPS // 2)
    run.save(name)
    return {"early losses": early[:, 0], "early norms": early[:, 1]} | run.finish()


def resumed(layout, is_recorded, name):
    run = Run(layout, is_recorded, seed=8)
    run.load(name)
    return run.finish()


def compare(what, ours, plain, run_again):
    """By verification's rule: equal if two plain runs are, and else within three times their gap.
    The simulated GPU adds up the ranks in another order than gloo, and gets some room."""
    for name, value in ours.items():
        away = (value - plain[name]).norm()
        dist.all_reduce(away, dist.ReduceOp.MAX)
        room = 0 if HAS_GPU else 2e-3 * plain[name].norm()
        gap = (run_again()[name] - plain[name]).norm() if away > room else 0
        print(f"{what}: {name} are {away:.3g} away", flush=True)
        assert away <= max(3 * gap, room), (what, name, gap, value, plain[name])


def main():
    dist.init_process_group("nccl" if HAS_GPU else "gloo")
    for layout in sys.argv[1:]:
        if os.environ.get("MEGAAOT_KEY_LOG"):
            run = Run(layout, is_recorded=True, seed=0)
            run.steps(0, 1)
            run.save("ci")
            run.train.close()
            continue
        plain = trained(layout, False, "plain")
        again = functools.cache(functools.partial(trained, layout, False, "again"))
        assert plain["early losses"].isfinite().all()
        compare(layout, trained(layout, True, "ours"), plain, again)
        compare(f"{layout}, resumed", resumed(layout, True, "plain"), plain, again)
        compare(f"{layout}, resumed plainly", resumed(layout, False, "ours"), plain, again)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
