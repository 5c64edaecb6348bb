"""The walk through PyTorch's own objects: tensors, modules, optimizers and scalers. C and the
compilers read these with no instruction, so the walk takes more of them than the list names."""

import types
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from megaaot._errors import UsageError
from megaaot.torch import _compat, _compiled, _tensors
from megaaot.torch._calls import dtensors, trees, wrappers
from megaaot.torch._compat import ranks
from megaaot.torch._key import authors, classes, code, generators
from megaaot.torch._key.guard import ABSENT
from megaaot.torch._key.optimizers import OptimizerWalk
from megaaot.torch._key.ranks import RankWalk, extends_machinery, is_distributed
from megaaot.torch._key.read_list import ReadList
from megaaot.torch._key.walk import Problem, Walker
from megaaot.torch._state.inventory import Inventory, check_module

# What decides the code that Triton makes, of its kernels, tuners, configs and constants.
_TRITON_PARTS: tuple[str, ...] = ("fn", "value", "values", "configs", "keys", "kwargs", "pre_hook")
_TRITON_PARTS += ("num_warps", "num_stages", "num_ctas", "maxnreg", "pre_run_hooks", "debug")
# Such a tensor can't be an input, so a graph that used its values would be refused.
_WITH_HISTORY = "a result of the last call"
_DDP_CURE = (
    "{} is wrapped in DDP, which can be recorded only in a step's `state`; put the wrapper there, "
    "or make blocks of the layers inside it. In place of replicate(), use DDP itself"
)


def _kinds(value: Any, tensors: dict[str, torch.Tensor], name: str) -> object:
    """A tree without its tensors' identities, or None if it isn't a tree of GPU tensors."""
    given: trees.Given = {}
    try:
        shape = trees.flatten(value, name, tensors, given)
    except UsageError:
        return None
    if given or not tensors or not all(map(_tensors.on_gpu, tensors.values())):
        return None
    if any(tensor.requires_grad for tensor in tensors.values()):
        has_history = all(t.grad_fn is not None for t in tensors.values() if t.requires_grad)
        kinds = [(t.dtype, list(t.shape)) for t in tensors.values()]
        tensors.clear()
        return (f"{_WITH_HISTORY} {kinds}",) if has_history else None
    return shape, [(type(t), t.dtype, t.shape, t.stride()) for t in tensors.values()]


def _is_compiled(value: Any) -> bool:
    """Whether it is a function that either `compile` has made."""
    if type(value) is not types.FunctionType:
        return False
    backend = _compat.compiled_backend(value)
    return _compiled.options_of(value) is not None or not (backend is None or backend is False)


class TrainingWalker(Walker):
    """`extras` are the GPU tensors that the step reads outside its state, which become inputs."""

    def __init__(
        self, reads: ReadList, vouched: Collection[str], inventory: Inventory, has_hooks: bool
    ) -> None:
        super().__init__(reads, vouched)
        self.extras: dict[str, torch.Tensor] = {}
        # For each place whose tensors the step replaces: its name, and how to get what is there.
        self.sources: list[tuple[str, Callable[[], Any]]] = []
        self._inventory, self._has_hooks = inventory, has_hooks
        self._state = {id(one.tensor): one.name for one in inventory.members()}
        self.optimizers = OptimizerWalk(self, inventory.optimizers, self._state, self.hooks)
        self.ranks = RankWalk(self, self._state, self.refuse)
        self._state_met: set[int] = set()
        self._device = str(inventory.device())
        self._arena = inventory.arena()
        self.guard.tensors += [one.tensor for one in inventory.tensors if not one.home]

    def _visitor(self, kind: type) -> Callable[[str, Any], str]:
        if any(kind is type(one) for one in self._inventory.optimizers.by_name.values()):
            return self._optimizer
        visitors: list[tuple[type, Callable[[str, Any], str]]] = [
            (torch.Tensor, self._tensor),
            (torch.nn.Module, self._layer),
            (torch.optim.Optimizer, self._optimizer),
            (torch.GradScaler, self._scaler),
            (torch.autocast, self._autocast),
            (torch.Generator, self._generator),
            (types.MethodType, lambda path, one: self._other(path, one) + self.ranks.method(one)),
        ]
        found = next((visit for base, visit in visitors if issubclass(kind, base)), None)
        return found or (self._extension if extends_machinery(kind) else super()._visitor(kind))

    def _extension(self, path: str, value: Any) -> str:
        return self.instance(self.claim(path, value), value, classes.attributes(value) or ())

    def _scalar(self, path: str, value: Any) -> str:
        # Each rank has another device, and all must have one key.
        if type(value) in (str, torch.device) and str(value) in (self._device, "cuda"):
            return "the state's GPU"
        return super()._scalar(path, value)

    def name_by_id(self, number: int) -> str | None:
        return self._state.get(number) or self.paths.get(number)

    def refuse(self, path: str, text: object) -> str:
        self.problems.append(Problem(path, str(text)))
        return "refused"

    def _tensor(self, path: str, tensor: torch.Tensor) -> str:
        if id(tensor) in self._state:
            self._state_met.add(id(tensor))
            name = self._state[id(tensor)]
            return _tensors.describe(tensor) + ("" if name == path else f" {name}")
        if wrappers.is_wrapper(tensor):
            return self._wrapper(path, tensor)
        path = self.claim(path, tensor)
        try:
            _tensors.check_plain(path, tensor)
        except UsageError as error:
            return self.refuse(path, error)
        if tensor.is_meta:
            return _tensors.describe(tensor)
        if vars(tensor):
            self.instance(path, tensor)
        else:
            self.guard.probes.append(vars(tensor).__len__)
        if not _tensors.on_gpu(tensor) and path in self.reads.reread:
            self.guard.tensors.append(tensor)
            return f"{_tensors.describe(tensor)} on the host"
        if not _tensors.on_gpu(tensor):
            return self.by_value(path, tensor)
        if tensor.grad_fn is not None:
            return f"{_WITH_HISTORY}, {tensor.dtype} {list(tensor.shape)}"
        self.guard.tensors.append(tensor)
        if tensor.data_ptr() in self._arena:
            offset = tensor.data_ptr() - self._arena.start
            return f"{_tensors.describe(tensor)} at {offset} in the state"
        return self._add_extra(path, tensor)

    def _wrapper(self, path: str, wrapper: torch.Tensor) -> str:
        """Takes all of its attributes, since a compiler reads them with no instruction."""
        path = self.claim(path, wrapper)
        try:
            wrappers.check(path, wrapper)
        except UsageError as error:
            return self.refuse(path, error)
        if wrapper.grad_fn is not None:
            return f"{_WITH_HISTORY}, {wrapper.dtype} {list(wrapper.shape)}"
        if dtensors.is_dtensor(wrapper):
            return self.ranks.dtensor(path, wrapper)
        self.guard.probes.append(_compat.layouts_check([wrapper]))
        kind = self.class_text(type(wrapper))
        with self.taking_everything():
            self.instance(path, wrapper, (), vars(wrapper).keys() - wrappers.attributes_of(wrapper))
        return f"{kind} {_tensors.describe(wrapper)}"

    def _add_extra(self, name: str, tensor: torch.Tensor) -> str:
        if name in self.extras or name in self._state.values():
            return self.refuse(name, trees.name_clash(name))
        self.extras[name] = tensor
        return _tensors.describe(tensor)

    def replaced(self, path: str, fetch: Callable[[], Any]) -> bool:
        name, tensors = f"{path}:before", {}  # type: ignore[var-annotated]
        if any(name == known for known, _ in self.sources):
            return True
        kinds = _kinds(fetch(), tensors, name)
        ids = set(map(id, tensors.values()))
        # One that is also held elsewhere is no longer the same tensor after the first call.
        if kinds is None or len(ids) < len(tensors) or ids & (self._state_met | self.paths.keys()):
            return False
        if tensors:
            self.sources.append((name, fetch))
        self.guard.probes.append(lambda: _kinds(fetch(), {}, name))
        texts = [self._add_extra(inner, tensor) for inner, tensor in tensors.items()]
        self.set(path, f"{kinds[0]} {texts}".replace(str(torch.Tensor), "tensor"))  # type: ignore[index]
        for inner, tensor in tensors.items():
            self.paths[id(tensor)] = inner
        return True

    def hooks(
        self, path: str, holder: Any, names: Iterable[str], flags: Iterable[str] = ()
    ) -> None:
        """Takes these tables' hooks in order. Their keys are left out: those vary by process."""
        for name in names if self._has_hooks else ():
            hooks = getattr(holder, name, None)
            if hooks is None:
                continue
            self.guard.whole(hooks)
            self.claim(f"{path}.{name}", hooks)
            if hooks:
                marks = [[key in getattr(holder, flag) for flag in flags] for key in hooks]
                self.add(
                    f"{path}.{name}", tuple(zip(hooks.values(), map(tuple, marks), strict=True))
                )

    def _layer(self, path: str, module: torch.nn.Module) -> str:
        path, own = self.claim(path, module), vars(module)
        try:
            check_module(path, module)
        except UsageError as error:
            return self.refuse(path, error)
        self.hooks(path, module, _compat.MODULE_HOOKS, _compat.MODULE_HOOK_FLAGS)
        self.guard.entries(own, _compat.MODULE_CONTAINERS)
        if (inner := _compat.compiled_child(module)) is not None:
            # torch.compile's wrapper adds nothing to a name.
            self.objects[f"{path}:compiled"] = self.objects.pop(path)
            self.paths[id(module)] = f"{path}:compiled"
            self._compiler(path, module)
            forward = self.guard.entry(own, "forward")
            if forward is not ABSENT and not _is_compiled(forward):
                self.add(f"{path}:compiled.forward", forward)
            return f"compiled {self.text(path, inner)}"
        more = ["forward", _compat.COMPILED_CALL]
        author = authors.of_class(type(module))
        # A compiler may run one of PyTorch's layers whole, and torch.fx makes code from text.
        if author is authors.Author.MACHINERY or (
            author is authors.Author.PYTORCH and self.reads.compiles
        ):
            more += [_compat.FX_SOURCE, *(name for name in own if name[0] != "_")]
        skipped = _compat.MODULE_CONTAINERS
        if isinstance(module, DistributedDataParallel):
            if not any(module is one for one in self._inventory.managed.ddp):
                return self.refuse(path, _DDP_CURE.format(path))
            more, skipped = [*more, *ranks.DDP_SETTINGS], skipped | {*ranks.DDP_DEVICES}
            self.set(f"{path}.moves_inputs", str(bool(self.guard.entry(own, "device_ids"))))
        name = self.instance(path, module, more, skipped)
        for key, parameter in _compat.parameters_of(module).items():
            if parameter is not None and id(parameter) not in self._state:
                text = f"the step reaches the parameter {path}.{key}; add its module to `state`"
                self.refuse(path, text)
        return name + "".join(self._table(path, module, table) for table in _compat.MODULE_TABLES)

    def _table(self, path: str, module: torch.nn.Module, name: str) -> str:
        table = vars(module)[name]
        inner = self.claim(f"{path}.{name}", table)
        on_host = [k for k, v in table.items() if torch.is_tensor(v) and not _tensors.on_gpu(v)]
        names = self.names_of(type(module))
        # A buffer on the host, such as a count, is a value like any other: it counts if it is read.
        if on_host and (name not in names or self.keys_of(inner, table) is not None):
            self.entries(inner, table, [k for k in table if k not in on_host or k in names], path)
            self.guard.probes.append(table.__len__)
            return f"({', '.join(table)})"
        return self.whole_dict(inner, table, path)

    def parameters(self) -> None:
        """Takes the parameters' hooks, and the attributes that were read of the state's tensors."""
        state = [one for one in self._inventory.tensors if not one.home]
        self.class_text(torch.Tensor)
        self.class_text(torch.nn.Parameter)
        names = {*self.names_of(torch.nn.Parameter), *self.names_of(torch.Tensor)}
        for one in state:
            self.objects.setdefault(f"{one.name}:tensor", one.tensor)
            if own := vars(one.tensor):
                self.entries(f"{one.name}:tensor", own, sorted(names & own.keys()), one.name)
        for one in self._inventory.wrappers:
            self.set(f"{one.name}:wrapper", self._wrapper(one.name, one.tensor))
        for one in self._inventory.parameters():
            self.hooks(one.name, one.tensor, _compat.TENSOR_HOOKS)
            # A tensor has no table until its first hook, so guard the attribute too.
            for name in _compat.TENSOR_HOOKS if self._has_hooks else ():
                self.guard.attribute(one.tensor, name)
        attributes = [vars(one.tensor) for one in state]
        self.guard.probes.append(lambda: list(map(len, attributes)))

    def _optimizer(self, path: str, optimizer: Any) -> str:
        path, name = self.claim(path, optimizer), self._inventory.optimizers.name_of(optimizer)
        if name is None:
            return self.refuse(path, f"the step reaches the optimizer {path}; add it to `state`")
        return self.optimizers.visit(name, path, optimizer)

    def _scaler(self, path: str, scaler: Any) -> str:
        path, settings = self.claim(path, scaler), [_compat.SCALER_ENABLED]
        if scaler.is_enabled():
            if not any(scaler is known for known in self._inventory.optimizers.scalers.values()):
                text = f"the step reaches the GradScaler {path}; add it to `state`"
                return self.refuse(path, text)
            settings += [*_compat.SCALER_TENSORS, *_compat.SCALER_SETTINGS]
            self.guard.probes.append(lambda: len(_compat.scaler_progress(scaler)))
            self.set(f"{path}.updating", str(bool(_compat.scaler_progress(scaler))))
        for key in settings:
            self.add(f"{path}.{key[1:]}", self.guard.entry(vars(scaler), key))
        return self.class_text(type(scaler))

    def _autocast(self, path: str, context: Any) -> str:
        """Takes only its settings: it also keeps the modes that it last found on entry."""
        path = self.claim(path, context)
        self.entries(path, vars(context), _compat.AUTOCAST_SETTINGS, path)
        return self.class_text(type(context))

    def _generator(self, path: str, generator: torch.Generator) -> str:
        """A step's launch follows one on the GPU. A block's doesn't, and only it has no hooks."""
        if not self._has_hooks or not generators.is_on_gpu(generator):
            return self._other(path, generator)
        text = generators.text_of(generator, self._inventory.device())
        return f"{text} {self.instance(self.claim(path, generator), generator)}"

    def _compiler(self, path: str, compiled: Any) -> None:
        """Takes the arguments that the module or the function was compiled with."""
        options, backend = _compiled.options_of(compiled), _compat.compiled_backend(compiled)
        if options is None:
            is_wrapper = type(backend).__module__ == "torch"
            options = dict(vars(backend)) if is_wrapper else {"backend": backend}
        else:
            self.set(f"{path}:compile", "at its first call")
        for name, value in sorted(options.items()):
            self.add_whole(f"{path}:compile.{name}", value)

    def machinery_function(self, path: str, function: types.FunctionType) -> str:
        if _is_compiled(function):
            self._compiler(path, function)
            names = (one for one in self.names_of(types.FunctionType) if not one.startswith("__"))
            self.entries(path, vars(function), sorted(names), path)
        # Its hooks are closures over a style's layouts and its mesh.
        if self.ranks.function(function) and "__wrapped__" not in vars(function):
            if function.__closure__:
                self._captured(self.claim(path, function), function, authors.Author.MACHINERY)
            return code.label_of(function)
        return super().machinery_function(path, function)

    def _triton_object(self, path: str, value: Any) -> str:
        """Triton isn't traced, so all that it may read counts: a config's arguments whole, and a
        kernel's annotations, which give its parameters' types."""
        own = vars(value)
        names = [name for name in _TRITON_PARTS if name in own]
        parts = {name: self.guard.attribute(value, name) for name in names}
        if type(parts.get("kwargs")) is dict:
            self.guard.whole(own["kwargs"])
            parts["kwargs"] = tuple(own["kwargs"].items())
        if type(own.get("fn")) is types.FunctionType:
            parts["annotations"] = repr(own["fn"].__annotations__)
        return self.items(path, parts.items() or [("name", getattr(value, "name", None))])

    def machinery_object(self, path: str, value: Any) -> str:
        label = classes.label(type(value))
        if label.startswith("triton."):
            return label + self._triton_object(self.claim(path, value), value)
        path = self.claim(path, value)
        if is_distributed(type(value).__module__):
            return self.ranks.text(path, value) + self.ranks.number(value)
        if isinstance(value, torch.jit.ScriptFunction):
            return f"{label} {self.by_value(path, value)}"
        name = _compat.operator_name(value) if _compat.schema_of(value) is None else value.name()
        return f"{label} {name or ''}"
