"""Each entry of megaaot.torch._compat against the real PyTorch, on the CPU and on a GPU.

A case sets up what it can through PyTorch's public interface, and checks what the entry makes of
it, so it fails when a release removes or changes the name. Each needs the fixture `adapter`.
"""

import collections
import concurrent.futures
import contextlib
import gc
import importlib
import inspect
import os
import sys
import types
import warnings
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.backends import cuda, cudnn
from torch.multiprocessing.reductions import reduce_tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

aten = torch.ops.aten
needs_cuda_build = pytest.mark.skipif(not torch.version.cuda, reason="PyTorch is built for the CPU")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")


@pytest.fixture
def compat(adapter):
    return importlib.import_module("megaaot.torch._compat")


@pytest.fixture
def patches(adapter):
    return importlib.import_module("megaaot.torch._compat.patches")


@pytest.fixture
def dynamo(adapter, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    yield importlib.import_module("megaaot.torch._compat.dynamo")
    torch.compiler.reset()


def idle(*_):
    pass


def test_this_release_has_every_name(adapter):
    adapter.torch._compat.release.check()


# Switches and modes


@contextlib.contextmanager
def changed(get, put, value):
    before = get()
    put(value)
    try:
        yield
    finally:
        put(before)


def assigned(owner, name, value):
    return changed(lambda: getattr(owner, name), lambda new: setattr(owner, name, new), value)


def flipped(owner, name):
    return assigned(owner, name, not getattr(owner, name))


def toggled(get, put):
    return changed(get, put, not get())


def autocast_setting(get, put, device, value):
    return changed(lambda: get(device), lambda new: put(device, new), value)


def deterministic(**options):
    def put(is_on):
        torch.use_deterministic_algorithms(is_on, **(options if is_on else {}))

    return toggled(torch.are_deterministic_algorithms_enabled, put)


def precision(owner):
    other = "ieee" if owner.fp32_precision == "tf32" else "tf32"
    return assigned(owner, "fp32_precision", other)


def preferred(choose, name):
    return changed(choose, choose, name)


AUTOCAST = torch.is_autocast_enabled, torch.set_autocast_enabled
AUTOCAST_DTYPE = torch.get_autocast_dtype, torch.set_autocast_dtype
# For each switch, a context that changes it.
CHANGES = {
    "grad": torch.no_grad,
    "inference": torch.inference_mode,
    "default_dtype": lambda: changed(torch.get_default_dtype, torch.set_default_dtype, torch.half),
    "default_tensor_device": lambda: changed(
        lambda: torch.FloatTensor, torch.set_default_tensor_type, torch.cuda.FloatTensor
    ),
    "autocast": lambda: autocast_setting(*AUTOCAST, "cuda", True),
    "autocast_dtype": lambda: autocast_setting(*AUTOCAST_DTYPE, "cuda", torch.bfloat16),
    "host_autocast": lambda: autocast_setting(*AUTOCAST, "cpu", True),
    "host_autocast_dtype": lambda: autocast_setting(*AUTOCAST_DTYPE, "cpu", torch.half),
    "autocast_cache": lambda: torch.autocast("cpu", cache_enabled=False),
    "matmul_fp32": lambda: precision(cuda.matmul),
    "conv_fp32": lambda: precision(cudnn.conv),
    "rnn_fp32": lambda: precision(cudnn.rnn),
    "fp16_reduction": lambda: flipped(cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    "bf16_reduction": lambda: flipped(cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    "fp16_accumulation": lambda: flipped(cuda.matmul, "allow_fp16_accumulation"),
    "blas": lambda: preferred(cuda.preferred_blas_library, "cublaslt"),
    "linalg": lambda: preferred(cuda.preferred_linalg_library, "cusolver"),
    "sm_carveout": lambda: changed(lambda: None, torch._C._set_sm_carveout_experimental, 8),
    "cudnn": lambda: flipped(cudnn, "enabled"),
    "cudnn_benchmark": lambda: flipped(cudnn, "benchmark"),
    "cudnn_deterministic": lambda: flipped(cudnn, "deterministic"),
    "deterministic": deterministic,
    "deterministic_warn_only": lambda: deterministic(warn_only=True),
    "deterministic_fill": lambda: flipped(torch.utils.deterministic, "fill_uninitialized_memory"),
    "flash_attention": lambda: sdpa_kernel(SDPBackend.MATH),
    "efficient_attention": lambda: sdpa_kernel(SDPBackend.MATH),
    "cudnn_attention": lambda: toggled(cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    "math_attention": lambda: sdpa_kernel(SDPBackend.FLASH_ATTENTION),
    "math_attention_reduction": lambda: toggled(
        cuda.fp16_bf16_reduction_math_sdp_allowed, cuda.allow_fp16_bf16_reduction_math_sdp
    ),
    "attention_order": lambda: sdpa_kernel([SDPBackend.MATH], set_priority=True),
    "torch_function": torch._C.DisableTorchFunction,
}
# PyTorch lets only a build or a machine with CUDA change these.
NEEDS = {"default_tensor_device": needs_cuda, "blas": needs_cuda, "linalg": needs_cuda}


def test_every_switch_can_be_read_and_has_a_change(compat):
    assert list(compat.SWITCHES) == list(CHANGES)
    assert all(read() == read() for read in compat.SWITCHES.values())
    assert compat.SWITCHES["attention_order"]() == "default"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", [pytest.param(n, marks=NEEDS.get(n, ())) for n in CHANGES])
def test_a_switch_shows_its_change(compat, name):
    read = compat.SWITCHES[name]
    before = read()
    with CHANGES[name]():
        during = read()
    assert str(during) != str(before)
    assert read() == before


def test_modes_are_listed_and_can_be_left(compat):
    seen = []

    class Functions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append("function")
            return func(*args, **(kwargs or {}))

    class Operators(compat.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    x = torch.ones(2)
    assert (compat.active_modes(), compat.dispatch_mode_count()) == ([], 0)
    with Functions() as functions, Operators() as operators:
        assert compat.active_modes() == [functions, operators]
        assert compat.dispatch_mode_count() == 1
        with compat.without_modes():
            x.sin()
        assert not seen
        x.cos()
    assert seen == ["function", aten.cos.default]


# Autograd


def test_the_innermost_saved_tensor_hooks_are_given(compat):
    assert compat.saved_tensor_hooks() is None
    with torch.autograd.graph.save_on_cpu(), torch.autograd.graph.saved_tensors_hooks(idle, abs):
        assert compat.saved_tensor_hooks() == (idle, abs)


@pytest.mark.parametrize("retains", [False, True])
def test_a_backward_pass_is_known_from_inside(compat, retains):
    x, seen = torch.ones(1, requires_grad=True), []
    x.register_hook(
        lambda _: seen.extend([compat.backward_pass_id(), compat.backward_retains_graph()])
    )
    x.sin().backward(retain_graph=retains)
    assert seen[0] >= 0 and seen[1] is retains
    assert compat.backward_pass_id() == -1


def test_a_write_to_a_leaf_is_known_by_its_error(compat):
    x = torch.ones(2, requires_grad=True)
    for target, other, is_known in [(x, 1, True), (x[:1], 1, True), (x + 1, torch.ones(3), False)]:
        with pytest.raises(RuntimeError) as raised:
            target.add_(other)
        assert compat.is_leaf_write(raised.value) is is_known


def test_a_backward_pass_can_be_wrapped(patches):
    x, seen = torch.ones(1, requires_grad=True), []

    def wrapper(run, roots, *args, **kwargs):
        seen.append(roots)
        return run(roots, *args, **kwargs)

    y = 3 * x
    with patches.wrapping_backward(wrapper):
        y.backward()
    (2 * x).backward()
    assert len(seen) == 1 and seen[0][0] is y and x.grad == 5


def test_grad_can_be_shadowed(compat, patches):
    parameter, seen = nn.Parameter(torch.ones(1)), []
    parameter.grad = gradient = torch.ones(1)
    with patches.shadowing_grad(lambda _: "got", lambda _, value="deleted": seen.append(value)):
        assert parameter.grad == "got"
        assert compat.TENSOR_FIELDS["grad"].__get__(parameter) is gradient
        parameter.grad = None
        del parameter.grad
    assert seen == [None, "deleted"] and parameter.grad is gradient
    assert {"data", "requires_grad"} <= compat.TENSOR_FIELDS.keys()


# Tensors


def test_a_tensor_has_a_version_and_a_base(compat):
    x = torch.ones(4)
    view = x[1:].add_(1)
    assert compat.version_of(x) == getattr(x, compat.VERSION_ATTRIBUTE) == 1
    assert compat.base_of(view) is x and compat.base_of(x) is None


def test_a_tensor_keeps_its_hooks_in_tables(compat):
    x = torch.ones(1, requires_grad=True)
    assert [getattr(x, name) for name in compat.TENSOR_HOOKS] == [None, None]
    x.register_hook(idle)
    x.register_post_accumulate_grad_hook(abs)
    assert [[*getattr(x, name).values()] for name in compat.TENSOR_HOOKS] == [[idle], [abs]]


def test_tensors_without_memory_are_told_apart(compat):
    x = torch.zeros(2)
    assert compat.has_storage(x) and not compat.has_storage(x.to_sparse())
    assert compat.is_zero_tensor(torch._efficientzerotensor(2)) and not compat.is_zero_tensor(x)


def test_dlpack_gives_the_same_memory_another_storage(compat):
    x = torch.ones(2)
    other = torch.from_dlpack(compat.to_dlpack(x))
    assert other.data_ptr() == x.data_ptr()
    assert compat.storage_id(other.untyped_storage()) != compat.storage_id(x.untyped_storage())


def test_a_storage_counts_its_users(compat):
    x = torch.ones(2)
    number = compat.storage_id(x.untyped_storage())
    before, view = compat.storage_use_count(number), x[1:]
    assert compat.storage_id(view.untyped_storage()) == number
    assert compat.storage_use_count(number) == before + 1


def test_a_tensor_counts_its_owners_that_python_doesnt_see(compat):
    x, owners = torch.ones(2), [torch.ones(2, requires_grad=True) for _ in range(2)]
    before = compat.tensor_use_count(x)
    owners[0].grad = owners[1].grad = x
    assert compat.tensor_use_count(x) == before + 2


def test_a_weak_storage_lasts_as_long_as_its_memory(compat):
    x = torch.ones(2)
    garbage = [x.untyped_storage()]
    garbage.append(garbage)
    reference = compat.weak_storage(garbage[0])
    del garbage
    gc.collect()
    assert reference() is x.untyped_storage()
    del x
    assert reference() is None


def test_a_revived_storage_outlives_its_tensor(compat):
    x = torch.full([2], 7, dtype=torch.uint8)
    reference = weakref.ref(x.untyped_storage())
    storage = compat.revived(reference)
    del x
    assert storage.tolist() == [7, 7]
    del storage
    assert compat.revived(reference) is None


def test_a_lazy_clone_marks_a_storage_until_it_may_be_written(compat):
    x = torch.ones(2)
    address = x.data_ptr()
    compat.lazy_clone(x)
    assert x.sum() == 2 and compat.is_copy_on_write(x)
    assert x.data_ptr() == address and not compat.is_copy_on_write(x)


@needs_cuda_build
def test_a_forbidden_tensor_or_storage_raises_the_message(compat):
    x, y = torch.ones(2), torch.ones(2)
    compat.forbid_tensor(x, "not this tensor")
    with pytest.raises(RuntimeError, match="not this tensor"):
        x.untyped_storage()
    compat.forbid_storage(compat.storage_id(y.untyped_storage()), "not this storage")
    with pytest.raises(RuntimeError, match="not this storage"):
        y.add_(1)


def test_a_tree_gives_its_leaves(compat):
    assert compat.tree_leaves(((1, [2]), {"a": 3})) == [1, 2, 3]


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.t_(),
        lambda x: x.resize_(1, 2),
        lambda x: x.requires_grad_(),
        lambda x: setattr(x, "data", x.double()),
        lambda x: setattr(x, "__class__", nn.Parameter),
    ],
)
def test_the_check_of_layouts_notices_a_change(compat, change):
    x = torch.ones(2, 2)
    check = compat.layouts_check([x])
    x.add_(1)
    assert check()
    change(x)
    assert not check()


def test_operators_on_lists_do_their_arithmetic(compat):
    def result(function, *args, **options):
        first = [torch.tensor(4.0)]
        return (function(first, *args, **options) or first)[0].item()

    two, nine = [torch.tensor(2.0)], [torch.tensor(9.0)]
    assert result(compat.foreach_add, two, alpha=3) == result(compat.foreach_add_, 6) == 10
    assert result(compat.foreach_mul, two) == result(compat.foreach_mul_, two[0]) == 8
    assert result(compat.foreach_div, two) == result(compat.foreach_div_, 2) == 2
    assert result(compat.foreach_maximum_, nine) == result(compat.foreach_copy_, nine) == 9
    assert result(compat.foreach_sub, two) == result(compat.foreach_sqrt) == 2
    assert result(compat.foreach_addcmul_, two, nine, 0.5) == 13
    assert result(compat.foreach_lerp_, two, 0.25) == 3.5
    assert result(compat.foreach_neg) == -4


# Modules


def test_a_module_keeps_its_parts_in_tables(compat):
    module = nn.Linear(1, 1)
    module.child, module.gain = nn.ReLU(), 2
    module.register_buffer("count", torch.zeros(1))
    tables = [compat.parameters_of(module), compat.buffers_of(module), compat.children_of(module)]
    assert [list(table) for table in tables] == [["weight", "bias"], ["count"], ["child"]]
    assert all(vars(module)[n] is t for n, t in zip(compat.MODULE_TABLES, tables, strict=True))
    assert vars(module)[compat.BUFFERS] is tables[1]
    assert vars(module).keys() - compat.MODULE_INTERNALS == {"in_features", "out_features", "gain"}
    containers = {name for name, one in vars(module).items() if isinstance(one, dict | set)}
    assert containers == compat.MODULE_CONTAINERS


def test_a_module_keeps_its_hooks_in_tables(compat):
    module, hooks = nn.ReLU(), [object() for _ in range(4)]
    first = module.register_forward_pre_hook(hooks[0], with_kwargs=True)
    second = module.register_forward_hook(hooks[1], with_kwargs=True)
    module.register_full_backward_pre_hook(hooks[2])
    module.register_full_backward_hook(hooks[3])
    assert [one for name in compat.MODULE_HOOKS for one in vars(module)[name].values()] == hooks
    assert [[*vars(module)[n]] for n in compat.MODULE_HOOK_FLAGS] == [[first.id], [second.id]]
    compat.state_dict_pre_hooks(module)[0] = lambda *args: hooks.append(args[0])
    module.state_dict()
    assert hooks[-1] is module


def test_global_hooks_are_in_tables(compat):
    modules, optimizers = nn.modules.module, sys.modules["torch.optim.optimizer"]
    registers = [
        *(modules.register_module_forward_pre_hook, modules.register_module_forward_hook),
        modules.register_module_full_backward_pre_hook,
        modules.register_module_full_backward_hook,
        *(
            optimizers.register_optimizer_step_pre_hook,
            optimizers.register_optimizer_step_post_hook,
        ),
    ]
    tables = [vars(sys.modules[m])[n] for m, names in compat.GLOBAL_HOOKS.items() for n in names]
    assert all(a is b for a, b in zip(compat.global_module_hooks(), tables[:4], strict=True))
    with mock.patch.dict(vars(modules)):
        for register, table in zip(registers, tables, strict=True):
            with register(idle):
                assert [*table.values()] == [idle]


def test_a_call_of_a_module_goes_through_these_names(compat):
    module = nn.ReLU()
    setattr(module, compat.MODULE_CALL, lambda: "plain")
    assert module() == "plain" and getattr(module, compat.COMPILED_CALL) is None
    module.compile(backend="eager")
    assert compat.COMPILED_CALL in vars(module)
    assert compat.children_of(torch.compile(module)) == {compat.COMPILED_CHILD: module}
    assert "relu" in vars(torch.fx.symbolic_trace(nn.ReLU()))[compat.FX_SOURCE]


# Optimizers, scalers and autocast


def optimizer_with_gradient(kind=torch.optim.SGD, gradient=1.0, **options):
    parameter = nn.Parameter(torch.ones(1))
    parameter.grad = torch.full((1,), gradient)
    return kind([parameter], lr=0.5, **options), parameter


def test_an_optimizer_keeps_its_hooks_in_tables(compat):
    optimizer, _ = optimizer_with_gradient()
    optimizer.register_step_pre_hook(idle)
    optimizer.register_step_post_hook(abs)
    optimizer.register_state_dict_post_hook(len)
    assert [[*vars(optimizer)[name].values()] for name in compat.STEP_HOOKS] == [[idle], [abs]]
    assert [*compat.state_dict_post_hooks(optimizer).values()] == [len]


def test_a_schedulers_wrapper_is_known(compat, patches):
    optimizer, _ = optimizer_with_gradient()
    assert not compat.has_scheduler_wrapper(optimizer)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, 10)
    with patches.without_scheduler_wrappers([optimizer]):
        assert "step" not in vars(optimizer)
    assert compat.has_scheduler_wrapper(optimizer)


def test_a_first_step_changes_no_flag_that_was_set_ahead(patches):
    optimizer, _ = optimizer_with_gradient(fused=True)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    own = {*vars(optimizer)}
    patches.skip_first_step_checks(optimizer)
    before = dict(vars(optimizer))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scheduler.step()
    optimizer.step()
    assert vars(optimizer) == before
    # Only a GPU reads the flag of the warning, which an optimizer has from the start.
    assert len(before.keys() - own) == 1


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD])
def test_an_update_can_be_replaced(patches, kind):
    (optimizer, parameter), adam, sgd = optimizer_with_gradient(kind), mock.Mock(), mock.Mock()
    with patches.replacing_updates(adam, sgd):
        optimizer.step()
    lists, settings = (sgd if kind is torch.optim.SGD else adam).call_args
    assert parameter == 1 and lists[0][0] is parameter and lists[1][0] is parameter.grad
    wanted = {"lr", "weight_decay", "maximize", "fused", "grad_scale", "found_inf"}
    if kind is torch.optim.SGD:
        assert len(lists) == 3 and wanted | {"momentum", "nesterov"} <= settings.keys()
    else:
        wanted |= {"beta1", "beta2", "eps", "capturable", "decoupled_weight_decay"}
        assert len(lists) == 6 and wanted <= settings.keys()
    optimizer.step()
    assert parameter != 1


def test_entries_are_replaced_and_put_back(patches):
    holder = {"a": 1, "b": 2}
    with (
        pytest.raises(KeyError),
        patches.replacing(holder, "a", 3),
        patches.replacing(holder, "c", 4),
    ):
        assert holder == {"a": 3, "b": 2, "c": 4}
        raise KeyError
    assert [*holder.items()] == [("a", 1), ("b", 2)]


def test_a_scaler_keeps_its_settings_and_progress(compat):
    scaler = torch.GradScaler("cpu", 4.0, 3.0, 0.25, 7)
    assert [vars(scaler)[name] for name in compat.SCALER_SETTINGS] == [3.0, 0.25, 7]
    assert vars(scaler)[compat.SCALER_ENABLED] is True
    tensors = compat.scaler_tensors(scaler, torch.device("cpu"))
    assert all(vars(scaler)[n] is t for n, t in zip(compat.SCALER_TENSORS, tensors, strict=True))
    assert compat.scale_of(scaler) is tensors[0]
    optimizer, _ = optimizer_with_gradient()
    scaler.step(optimizer)
    assert len(compat.scaler_progress(scaler)) == 1
    scaler.update()
    assert not compat.scaler_progress(scaler) and [one.item() for one in tensors] == [4.0, 1]
    assert compat.unscales_itself(optimizer_with_gradient(fused=True)[0])
    assert not compat.unscales_itself(optimizer)


def test_the_check_for_an_overflow_can_be_replaced(compat, patches):
    scaler, (optimizer, _) = torch.GradScaler("cpu"), optimizer_with_gradient(gradient=torch.inf)
    scaler.scale(torch.ones(1))
    optimizer.step = lambda: optimizer.found_inf.item()
    with patches.replacing_overflow_check(scaler):
        assert scaler.step(optimizer) == 1.0
    assert not compat.scaler_progress(scaler)
    assert scaler.step(optimizer) is None


@pytest.fixture
def optim(adapter):
    return importlib.import_module("megaaot.torch._compat.optim")


def test_an_optimizers_hooks_are_found_and_set_aside(optim):
    (optimizer, _), hook = optimizer_with_gradient(), mock.Mock(return_value=None)
    assert not optim.calls_step_hooks(optimizer)
    with sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook(hook):
        assert optim.calls_step_hooks(optimizer) and not optim.has_step_hooks(optimizer)
        optimizer.register_step_post_hook(hook)
        assert optim.has_step_hooks(optimizer)
        vars(optimizer).update(optim.empty_hook_tables())
        with optim.without_global_hooks():
            optimizer.step()
    hook.assert_not_called()


def test_a_step_that_is_already_bound_can_be_wrapped(optim):
    optimizer, parameter = optimizer_with_gradient()
    step = optimizer.step
    with optim.wrapping_step(type(optimizer), lambda body, one: one):
        assert step() is optimizer and parameter == 1
    assert step() is None and parameter == 0.5


def test_a_scaler_says_whose_step_it_may_skip(optim):
    scaler, (optimizer, parameter), seen = torch.GradScaler("cpu"), optimizer_with_gradient(), []
    scaler.scale(torch.ones(1))
    with optim.announcing_scaled_steps(scaler, seen.append):
        scaler.step(optimizer)
    assert seen == [optimizer] and parameter != 1


def test_an_optimizers_operators_have_their_names(optim):
    assert torch._foreach_add_.__name__ == f"{optim.FOREACH}add_"
    assert optim.operator_of(aten._to_copy.default) == ("aten", optim.CONVERSION)
    two = torch.tensor(2.0)
    assert optim.foreach_addcmul([torch.ones(2)], [two], [torch.ones(2)])[0].tolist() == [3, 3]
    call = type(aten.add).__call__
    assert (call.__module__, call.__name__) == optim.OPERATOR_CALL
    with torch.device("meta"), optim.without_innermost_mode():
        assert torch.ones(1).is_cpu


def test_a_compiled_function_can_be_given_other_arguments(compat, optim, dynamo):
    graphs = []
    double = torch.compile(
        lambda x: 2 * x, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    assert double in optim.compiled_functions(gc.get_objects())
    with optim.intercepting([double], lambda call, n: call(torch.ones(n)), compat.leave_alone):
        assert double(3).tolist() == [2, 2, 2]
    assert double(torch.zeros(3)).tolist() == [0, 0, 0] and len(graphs) == 1


def test_dynamo_can_be_allowed_more_compiles(optim, dynamo):
    double = torch.compile(lambda x: 2 * x, backend="eager", fullgraph=True, dynamic=False)
    with optim.allowing_more_compiles(2):
        for size in range(2, 14):
            double(torch.ones(size))
    with pytest.raises(Exception, match=r"recompile_limit|fullgraph=True"):
        double(torch.ones(20))


def test_autocast_keeps_its_settings(compat):
    own = vars(torch.autocast("cpu", torch.half, enabled=True, cache_enabled=False))
    assert [own[name] for name in compat.AUTOCAST_SETTINGS] == ["cpu", torch.half, True, False]


# Operators


def test_operators_are_named(compat):
    assert compat.operator_name(aten.add.Tensor) == compat.operator_name(aten.add) == "aten::add"
    assert compat.operator_name(torch.add) is compat.schema_of(aten.add) is None
    schema = compat.schema_of(aten.add_.Tensor)
    assert schema.is_mutable and schema.arguments[0].name == "self"
    assert schema.arguments[0].alias_info.is_write and not schema.arguments[1].alias_info


def test_an_operator_keeps_its_schema_and_tags(compat):
    schema, tags, *each = compat.traits_of(aten.rand.default)
    assert schema is aten.rand.default._schema and tags is aten.rand.default.tags
    assert torch.Tag.nondeterministic_seeded in each and compat.traits_of(aten.rand) == []


def test_pytrees_registry_is_read(adapter):
    pytree = importlib.import_module("megaaot.torch._compat.pytree")
    constant = type("Constant", (), {"__eq__": idle, "__hash__": idle})
    assert not pytree.is_registered(constant)
    torch.utils._pytree.register_constant(constant)
    assert pytree.is_registered(constant) and not pytree.has_children(constant)
    assert pytree.has_children(collections.deque)
    assert pytree.flatten(collections.deque([[1], 2], 3)) == ([[1], 2], 3)
    assert pytree.unflatten(collections.deque, [1], 3).maxlen == 3


def test_pytorchs_own_operators_are_where_they_were(compat):
    importlib.import_module("torch._inductor.inductor_prims")
    importlib.import_module("torch._inductor.lowering")
    importlib.import_module("torch.distributed.fsdp")
    names = [schema.name for schema in torch._C._jit_get_all_schemas()]
    namespaces = {name.partition("::")[0] for name in names}
    assert {*compat.OWN_OPERATORS} <= namespaces
    seen = []

    class Names(compat.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(compat.operator_name(func))
            return func(*args, **(kwargs or {}))

    x = torch.ones(1)
    with Names():
        x.to(torch.double).copy_(x)
    assert tuple(seen) == compat.COPY_OPERATORS


def test_a_custom_operator_keeps_its_functions(compat):
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    def setup(ctx, inputs, output):
        pass

    made = torch.library.custom_op("compat_cases::twice", twice, mutates_args=())
    made.register_autograd(idle, setup_context=setup)
    assert compat.custom_ops["compat_cases::twice"] is made
    assert compat.operator_name(made) == "compat_cases::twice"
    *functions, kernels = (vars(made)[name] for name in compat.CUSTOM_OP_PARTS)
    assert functions == [twice, idle, setup] and list(kernels) == [None]


def test_a_registered_kernel_is_followed(compat, patches, monkeypatch):
    monkeypatch.setattr(torch.library.Library, "impl", torch.library.Library.impl)
    patches.follow_registrations(kernels := collections.defaultdict(dict))
    library = torch.library.Library("compat_cases", "FRAGMENT")
    library.define("wave.low(Tensor x) -> Tensor")
    library.impl("wave.low", torch.sin, "CPU")
    library.impl(torch.ops.compat_cases.wave.low, torch.cos, "Meta")
    assert kernels == {"compat_cases::wave": {"low/CPU": torch.sin, "low/Meta": torch.cos}}
    assert "compat_cases/wave.low/CPU" in compat.python_kernels
    assert torch.ops.compat_cases.wave(torch.zeros(1)) == 0


def test_a_storage_is_checked_before_it_is_sent_to_another_process(patches, monkeypatch):
    monkeypatch.setattr(torch.UntypedStorage, "_share_cuda_", torch.UntypedStorage._share_cuda_)
    tensor = torch.ones(2, device="cuda" if torch.cuda.is_available() else "cpu")
    check = mock.Mock(side_effect=LookupError)
    patches.check_sharing(check)
    # Only a GPU's tensor takes this path, so the CPU's goes in at its last step.
    with pytest.raises(LookupError):
        reduce_tensor(tensor) if tensor.is_cuda else tensor._typed_storage()._share_cuda_()
    check.assert_called_once_with(tensor.data_ptr())


# What differs between releases


@pytest.fixture
def graphs(adapter, monkeypatch):
    module = importlib.import_module("megaaot.torch._compat.graphs")
    for name in module.allocator_settings():
        monkeypatch.delenv(name)
    return module


@pytest.mark.parametrize(("version", "is_registered"), [("2.13.1", True), ("2.14.0", False)])
def test_generators_are_registered_while_that_does_something(
    graphs, monkeypatch, version, is_registered
):
    class Graph:
        def __new__(cls, *_, **options):
            return mock.Mock(options=options)

    real = inspect.signature(torch.cuda.CUDAGraph.__new__)
    Graph.__new__.__signature__ = real
    monkeypatch.setattr("torch.cuda.CUDAGraph", Graph)
    monkeypatch.setattr("torch.__version__", version)
    graph = graphs.new_graph(["generator"] * 9)
    assert graph.register_generator_state.called == is_registered
    given = real.bind(Graph, **graph.options)
    given.apply_defaults()
    assert given.arguments["keep_graph"] and given.arguments.get("num_rng_states", 10) > 9


def test_cublas_keeps_its_workspaces_where_that_is_a_choice(graphs, monkeypatch):
    name = "TORCH_CUBLAS_WORKSPACE_CACHE"
    monkeypatch.setenv(name, "0")
    graphs.keep_blas_workspaces()
    assert os.environ.pop(name) == "0"
    graphs.keep_blas_workspaces()
    is_a_choice = name in Path(cuda.__file__).read_text()
    assert os.environ.get(name) == ("1" if is_a_choice else None)


@pytest.mark.parametrize(
    ("version", "backend", "setting", "fault"),
    [
        ("2.10.0", "native", "PYTORCH_ALLOC_CONF=expandable_segments:True", None),
        ("2.9.1", "native", "PYTORCH_ALLOC_CONF=expandable_segments:False", None),
        ("2.9.1", "native", "PYTORCH_ALLOC_CONF=expandable_segments:True", "of PYTORCH_ALLOC_CONF"),
        ("2.16.0", "native", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "unset it"),
        ("2.16.0", "pluggable", "PYTORCH_ALLOC_CONF=max_split_size_mb:64", "change_current"),
    ],
)
def test_an_allocator_with_no_pools_is_named(graphs, monkeypatch, version, backend, setting, fault):
    monkeypatch.setattr("torch.__version__", version)
    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.setattr("torch.cuda.get_allocator_backend", lambda: backend)
    monkeypatch.setenv(*setting.split("="))
    assert graphs.allocator_settings() == dict([setting.split("=")])
    assert fault in graphs.allocator_fault() if fault else graphs.allocator_fault() is None


# CUDA


@needs_cuda_build
def test_a_build_for_cuda_has_its_names(compat):
    entries = [compat.current_stream_handle, compat.begin_allocating, compat.end_allocating]
    entries += [compat.release_pool, compat.clear_cublas_workspaces]
    assert all(type(one) is types.BuiltinFunctionType for one in entries)


@pytest.fixture
def crossings(adapter):
    return importlib.import_module("megaaot.torch._compat.crossings")


def test_reads_and_copies_are_intercepted_and_then_left_alone(crossings):
    device, seen = "cuda" if torch.cuda.is_available() else "cpu", []
    x, registered = torch.ones(2, device=device), set(torch.library._impls)

    def copy(stock, target, source, *rest):
        seen.append((source.sum().item(), any(rest)))
        return stock(target, source * 2, *rest)

    with crossings.intercepting(lambda stock, one: stock(one) - 1, copy, device.upper()):
        assert (x[0].item(), bool(x[0]), x.copy_(x, non_blocking=True) is x) == (0, False, True)
        with crossings.unseen():
            assert x[0].item() == 2
        with concurrent.futures.ThreadPoolExecutor() as pool:
            assert pool.submit(x[0].item).result() == 2
        torch.ops.aten.copy_(x, 3)
    assert (x[0].item(), seen, torch.library._impls) == (6, [(2, True), (3, False)], registered)
    assert crossings.divert(lambda stock: crossings.divert(None, stock), lambda: 5) == 5


def test_a_compiler_at_work_is_noticed(crossings, dynamo):
    seen = []
    torch.compile(lambda x: x + 1, backend=lambda g, _: seen.append(crossings.is_compiling()) or g)(
        torch.ones(1)
    )
    assert (seen, crossings.is_compiling()) == ([True], False)


def test_a_generator_has_one_id_in_an_operator(crossings, compat):
    own, seen = torch.Generator(), []

    class Noting(compat.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(crossings.generator_id(kwargs["generator"]))
            return func(*args, **kwargs)

    with Noting():
        aten.rand.generator([1], generator=own)
    assert seen == [crossings.generator_id(own)] != [crossings.generator_id(torch.Generator())]


@needs_cuda
def test_a_capture_can_be_hidden(crossings, compat):
    x, side = torch.ones(1, device="cuda"), torch.cuda.Stream()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), crossings.hiding_capture():
        x += 1
        torch.cuda.synchronize()
        assert compat.is_capturing() and not torch.cuda.is_current_stream_capturing()
        with torch.cuda.stream(side), pytest.raises(RuntimeError, match="several streams"):
            torch.cuda.synchronize()
    assert not compat.is_capturing()


@needs_cuda
def test_the_current_stream_gives_its_handle(compat):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert compat.current_stream_handle(stream.device.index) == stream.cuda_stream


@needs_cuda
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_wait_is_known_by_its_error(compat):
    x = torch.ones(1, device="cuda")
    mode = changed(torch.cuda.get_sync_debug_mode, torch.cuda.set_sync_debug_mode, "error")
    with mode, pytest.raises(RuntimeError) as raised:
        x.item()
    assert compat.is_refused_wait(raised.value) and not compat.is_refused_wait(RuntimeError())


@needs_cuda
def test_allocations_go_to_a_pool_meanwhile(compat):
    def pool_of(tensor):
        for one in torch.cuda.memory_snapshot():
            if 0 <= tensor.data_ptr() - one["address"] < one["total_size"]:
                return one["segment_pool_id"]

    pool, device = torch.cuda.MemPool(), torch.cuda.current_device()
    compat.begin_allocating(device, pool.id)
    try:
        inside = torch.empty(8, device="cuda")
    finally:
        compat.end_allocating(device, pool.id)
        compat.release_pool(device, pool.id)
    outside = torch.empty(8, device="cuda")
    found = pool_of(inside), pool_of(outside)
    del inside
    assert found[0] == pool.id != found[1]


@needs_cuda
def test_no_workspace_of_cublas_is_left_after_clearing(compat):
    x = torch.ones(8, 8, device="cuda")
    gc.collect()
    compat.clear_cublas_workspaces()
    before = torch.cuda.memory_allocated()
    torch.mm(x, x)
    torch.cuda.synchronize()
    compat.clear_cublas_workspaces()
    assert torch.cuda.memory_allocated() == before


# Ranks


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize(("bucket_bytes", "count"), [(1 << 20, 1), (16, 2)])
def test_tensors_are_broadcast_in_buckets(compat, collectives, one_rank, bucket_bytes, count):
    seen = []
    with collectives.intercepting(seen.append):
        compat.broadcast_coalesced([torch.ones(4), torch.ones(4)], bucket_bytes)
    assert [one.name for one in seen] == ["broadcast"] * count


def test_a_capture_can_be_feigned(patches):
    own = torch.cuda.is_current_stream_capturing
    with patches.telling_of_capture(lambda: True):
        assert torch.cuda.is_current_stream_capturing()
    assert torch.cuda.is_current_stream_capturing is own


def test_a_fake_mode_is_seen(compat):
    assert not compat.is_faking()
    with torch._subclasses.FakeTensorMode():
        assert compat.is_faking()


# Compilers


def test_the_machinery_is_where_it_was(compat, dynamo):
    folder = Path(torch.__file__).parent
    missing = [name for name in compat.MACHINERY_FILES if not [*folder.glob(f"{name}*")]]
    assert missing == (["distributed/_mesh_layout"] if torch.__version__ < "2.10" else [])
    wrapper = torch.func.grad(torch.sin)
    assert wrapper.__code__.co_filename.startswith(f"{folder}/{compat.FUNCTORCH_FOLDER}")
    cache = importlib.import_module("torch._inductor.codecache").PyCodeCache
    assert cache.load("VALUE = 1").__name__.startswith(compat.INDUCTOR_MODULES)


def test_dynamos_helpers_are_where_they_were(compat):
    backend = compat.compiled_backend(torch.compile(torch.sin))
    helpers = type(backend).__eq__, nn.parallel.DistributedDataParallel._get_active_ddp_module
    assert {one.__name__: one.__module__ for one in helpers} == compat.DYNAMO_HELPERS


def test_dynamos_attributes_are_known(compat, dynamo):
    torch._dynamo.mark_dynamic(x := torch.ones(4), 0)
    assert any(name.startswith(compat.DYNAMO_ATTRIBUTES) for name in vars(x))


def test_the_compilers_settings_are_listed(compat):
    found = {name: rest for name, *rest in compat.compiler_settings()}
    assert len(found) == 3 and not compat.holds_settings(vars(torch))
    assert all(
        compat.holds_settings(vars(module)) and entries for module, entries in found.values()
    )
    settings, entries = found["torch._inductor.config"]
    assert "compile_threads" not in entries and entries["freezing"].default is False
    overrides = compat.overrides_of([*entries.values()])
    before = overrides()
    assert not compat.is_freezing() and overrides() == before
    with settings.patch(freezing=True):
        assert compat.is_freezing() and overrides() != before


def test_the_assembler_that_inductor_chooses_for_itself_is_known(compat, monkeypatch):
    tasks, name = (
        importlib.import_module("torch._inductor.runtime.compile_tasks"),
        "TRITON_PTXAS_PATH",
    )
    with mock.patch.dict(os.environ), monkeypatch.context() as patch:
        os.environ.pop(name, None)
        # Only some builds of PyTorch have one.
        for holder, question in [(Path, "exists"), (Path, "is_file"), (os, "access")]:
            patch.setattr(holder, question, lambda *_: True)
        tasks._set_triton_ptxas_path.__wrapped__()
        chosen = os.environ[name]
    assert compat.is_inductors_own_setting(name, chosen)
    assert not compat.is_inductors_own_setting(name, "/opt/ptxas")


def test_the_stance_is_found(compat):
    holder, key = compat.stance_place()
    before = holder[key]
    with torch.compiler.set_stance("force_eager"):
        assert holder[key] is not before and holder[key].stance == "force_eager"


@pytest.mark.parametrize("plain", [lambda x: x, nn.ReLU()], ids=["function", "module"])
def test_the_arguments_of_compile_are_found(compat, plain):
    assert compat.compiled_backend(plain) is None
    backend = compat.compiled_backend(torch.compile(plain, backend=idle, dynamic=True))
    assert type(backend).__module__ == "torch"
    assert idle in vars(backend).values() and vars(backend)["dynamic"] is True
    for mode, has_graphs in [("default", False), ("reduce-overhead", True)]:
        backend = compat.compiled_backend(torch.compile(plain, mode=mode))
        assert compat.has_inductor_graphs(backend) is has_graphs


def test_the_module_inside_a_compiled_one_is_found(compat):
    inner = nn.ReLU()
    assert compat.compiled_child(torch.compile(inner, backend=idle)) is inner
    assert compat.compiled_child(inner) is compat.compiled_child(object.__new__(nn.ReLU)) is None


def test_inductors_graphs_can_be_turned_off(compat):
    config = importlib.import_module("torch._inductor.config")
    with config.patch({"triton.cudagraphs": True}):
        with compat.without_inductor_graphs():
            assert not config.triton.cudagraphs
        assert config.triton.cudagraphs


def test_compiles_are_counted(compat, dynamo):
    before = compat.compile_counts()
    # This needs no kernel to be generated.
    torch.compile(lambda x: x @ x)(torch.ones(8, 8))
    assert compat.compile_counts() == {name: count + 1 for name, count in before.items()}


COMPILED = """
import torch

class Settings:
    gain = 2.0

settings = Settings()
settings.shift = 3.0

def function(x):
    y = torch.add(x, settings.shift, alpha=settings.gain)
    torch._dynamo.graph_break()
    return y.sin()
"""


@pytest.fixture
def traced(dynamo, monkeypatch, tmp_path):
    """A function that has been compiled under the hooks, and all that they reported."""
    (tmp_path / "to_compile.py").write_text(COMPILED)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "to_compile", raising=False)
    scope, seen = vars(importlib.import_module("to_compile")), collections.defaultdict(list)
    own = {*scope}

    def on_instruction(one):
        name = one.instruction.opname
        is_wanted = name in ("LOAD_ATTR", "LOAD_METHOD") or name.startswith("CALL")
        seen["instructions"].append((one, one.operands(8) if is_wanted else None))

    def on_input(value, attributes):
        seen["inputs"].append(value)
        seen["attributes"] += attributes

    hooks = dynamo.Hooks(on_instruction, on_input, seen["compiling"].append)
    compiled, x = torch.compile(scope["function"], backend="eager"), torch.ones(2)
    with hooks.installed():
        seen["caches"] = torch._functorch.config.enable_autograd_cache
        compiled(x)
    more = {"scope": scope, "added": scope.keys() - own, "made": hooks.made}
    return types.SimpleNamespace(**seen, **more, hooks=hooks, compiled=compiled, x=x)


def test_dynamo_reports_its_instructions_with_their_operands(dynamo, traced):
    first = traced.instructions[0][0]
    assert type(first) is dynamo.Traced and first.scope is traced.scope
    assert first.code is traced.scope["function"].__code__
    reads = {one.instruction.argval: (one.line, got[-1]) for one, got in traced.instructions if got}
    assert reads["add"] == (11, torch) and reads["shift"] == (11, traced.scope["settings"])
    one, operands = next(p for p in traced.instructions if p[0].instruction.opname[:4] == "CALL")
    assert any(operand is torch.add for operand in operands)
    assert ("alpha",) in (one.keywords, operands[-1])
    assert any(operand is dynamo.EMPTY for operand in operands) or sys.version_info < (3, 11)


def test_dynamo_knows_only_the_class_of_a_result(dynamo):
    seen = {}

    def on_instruction(one):
        if one.instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            (seen[one.instruction.argval],) = one.operands(1)
            return "pushed" if one.instruction.argval == "T" else None

    with dynamo.Hooks(on_instruction, idle, idle).installed():
        torch.compile(lambda x: (x + 1).T.sin(), backend="eager")(torch.ones(2, 2))
    assert seen == {"T": dynamo.Typed(torch.Tensor), "sin": "pushed"}
    assert dynamo.Hooks(idle, idle, idle)._value_of(types.SimpleNamespace()) is dynamo.UNKNOWN


def test_dynamo_reports_its_inputs_and_compiles(traced):
    assert any(one is traced.x for one in traced.inputs)
    assert (traced.scope["settings"], "shift") in traced.attributes
    assert traced.compiling == [True, False, True, False] and traced.caches is False
    count = len(traced.instructions)
    torch.compile(lambda x: x.cos(), backend="eager")(traced.x)
    assert (len(traced.instructions), len(traced.compiling), len(traced.made)) == (count, 4, 2)


def test_dynamos_code_is_known(compat, dynamo, traced):
    body = traced.scope["function"].__code__
    first, rest = map(dynamo.original_of, traced.made)
    assert first is body and dynamo.original_of(body) is None
    assert dynamo.is_continuation(rest) and not dynamo.is_continuation(first)
    assert traced.added and all(map(compat.is_dynamo_global, traced.added))
    assert not any(map(compat.is_dynamo_global, traced.scope.keys() - traced.added))
    with traced.hooks.installed():
        traced.compiled(traced.x)
        assert len(traced.made) == 2
        dynamo.forget(traced.made[0])
        traced.compiled(traced.x)
    assert dynamo.original_of(traced.made[2]) is body


def test_a_table_of_code_is_weak_and_exact(dynamo):
    table, (one, equal) = dynamo.code_table(), (compile("1", "", "eval") for _ in range(2))
    table[one] = value = torch.ones(1)
    assert table[one] is value and equal == one and equal not in table
    before = sys.getrefcount(value)
    del one
    assert sys.getrefcount(value) == before - 1


def test_dynamo_leaves_a_callback_and_its_calls_alone(compat, dynamo):
    def inner(x):
        return x.sin(), torch.compiler.is_compiling()

    def callback(x):
        return inner(x.cos())[1]

    assert torch.compile(callback, backend="eager")(torch.ones(1))
    torch.compiler.reset()
    compat.leave_alone([callback.__code__])
    assert not torch.compile(callback, backend="eager")(torch.ones(1))


def test_what_torch_compile_changes_at_once_can_be_changed_without_it(patches):
    patches.patch_as_compile_does()
    before = [dict(vars(kind)) for kind in (torch.optim.AdamW, torch.distributions.Distribution)]
    assert "_init_group" in before[0]
    torch.compile(abs, backend="eager")
    assert before == [
        dict(vars(one)) for one in (torch.optim.AdamW, torch.distributions.Distribution)
    ]


@pytest.mark.skipif(torch.cuda.is_available(), reason="it may take CUPTI from later cases")
def test_a_profiler_is_noticed(compat):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert compat.is_profiling()
    assert not compat.is_profiling()
