"""Finds all that capture would bake into a step: the code that it reaches, and the values.

docs/pytorch.md says what this sees and what it can't. Where it is unsure it takes in too much,
which costs a recording, rather than too little, which would train wrongly.
"""

import argparse
import collections
import contextlib
import enum
import functools
import importlib
import importlib.util
import inspect
import itertools
import logging
import pathlib
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.optim.swa_utils import AveragedModel

from megaaot._errors import UsageError
from megaaot._handles import Scalar
from megaaot.torch import _classes, _code, _rates, _tensors
from megaaot.torch._state import MODULE_INTERNALS, Inventory, check_module
from megaaot.torch._trees import field_name, name_clash
from megaaot.torch._watch import ABSENT, Watch, cell_value

OBJECTS_MAX = 200_000
TEXT_MAX = 500
HOST_DATA_MAX = 1 << 20

_ARENAS, _STATE_BYTES = range(0x4000_0000_0000, 0x4800_0000_0000), 1 << 39

_SCALARS = (type(None), bool, int, float, str, bytes, complex)
_BY_REPR = (enum.Enum, range, slice, pathlib.PurePath, torch.dtype, torch.device, torch.layout)
_BY_REPR += (torch.memory_format, torch.Size, type(...), itertools.count)  # type: ignore[assignment]
# With any of these in reach, an attribute may be read without being named.
_REFLECTION = frozenset(
    ["getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter", "fields"]
)
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# The rest of Inductor's options change only speed, and some differ from machine to machine.
_COMPILE_OPTIONS = (
    "fallback_random",
    "emulate_precision_casts",
    "max_autotune",
    "triton.cudagraphs",
)
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_CLASS_INTERNALS = frozenset(["__dict__", "__weakref__", "__doc__", "__annotations__", "_abc_impl"])


class Reach:
    """`fields` are the values, `code` the sources and libraries, and `extras` the GPU tensors that
    are in reach and not in the state."""

    def __init__(self, inventory: Inventory) -> None:
        self.fields: dict[str, Scalar] = {}
        self.code: dict[str, str] = {}
        self.extras: dict[str, torch.Tensor] = {}
        self.watch = Watch()
        self._inventory = inventory
        self._state_names = {id(slot.tensor): slot.name for slot in inventory.slots}
        # Each rank has another, and all have one key.
        self._device = next(str(slot.tensor.device) for slot in inventory.slots if not slot.home)
        address = max((s.tensor.data_ptr() for s in inventory.slots if not s.home), default=0)
        self._arena = address - address % _STATE_BYTES
        self._seen: dict[int, tuple[str, object]] = {}
        self._files: dict[str, set[str]] = collections.defaultdict(set)
        self._functions: collections.Counter[str] = collections.Counter()
        self._kinds: dict[int, type] = {}
        self._words: set[str] = set()
        # Objects of which only the attributes that some code names matter, and those done so far.
        self._by_name: list[tuple[str, dict[str, Any], set[str], bool]] = []
        self.watch.tensors += [slot.tensor for slot in inventory.slots]

    def add(self, path: str, value: Any, whole: bool = True) -> None:
        """With `whole`, an object's attributes count whether or not the user's code names them."""
        text = self._text(path, value, whole)
        if issubclass(type(value), torch.nn.Module) and not text.startswith("<"):
            self._set(f"{path}.training", getattr(value, "_orig_mod", value).training)
        is_number = type(value) in (bool, int, float)
        self._set(path, value if is_number else text)

    def finish(self) -> None:
        self._parameters()
        self._patches("functional", vars(torch.nn.functional))
        while any([self._take_named(*entry) for entry in list(self._by_name)]):
            pass
        self._job()
        for label, parts in self._files.items():
            self.code[f"source:{field_name(label)}"] = _code.digest(repr(sorted(parts)).encode())
        self.watch.seal()

    def _job(self) -> None:
        """A step that asks about its job bakes the answer in."""
        questions = {"is_initialized", "get_world_size", "get_rank"} & self._words
        if id(torch.nn.SyncBatchNorm) in self._kinds:
            questions.add("get_world_size")
        if questions and torch.distributed.is_available():
            self.watch.probes.append(torch.distributed.is_initialized)
            for name in sorted(questions) if torch.distributed.is_initialized() else ():
                self._set(f"distributed.{name}", getattr(torch.distributed, name)())

    def _set(self, path: str, value: Scalar) -> None:
        if isinstance(value, str) and len(value) > TEXT_MAX:
            value = f"{value[: TEXT_MAX - 40]}... {_code.digest(value.encode(errors='replace'))}"
        while path in self.fields and repr(self.fields[path]) != repr(value):
            path += "'"
        self.fields[path] = value

    def _text(self, path: str, value: Any, whole: bool) -> str:
        if type(value) in (str, torch.device) and str(value) in (self._device, "cuda"):
            return "the state's GPU"
        if isinstance(value, _SCALARS + _BY_REPR):
            if isinstance(value, itertools.count):
                self.watch.probes.append(value.__repr__)
            return repr(value)
        if type(value) is tuple:
            return self._items(path, "", enumerate(value), whole)
        if id(value) in self._state_names:
            self.watch.flagged[id(value)] = value
            return f"{self._state_names[id(value)]} {_tensors.describe(value)}"
        # Some objects are made as they are read, so each is held, or its id could be used again.
        # One that was taken by name is visited again if it turns out to count whole.
        visit = self._visitor(value)
        key = ~id(value) if not whole and visit in (self._other, self._container) else id(value)
        known = self._seen.get(id(value)) or self._seen.get(key)
        if known:
            return known[0]
        if len(self._seen) > OBJECTS_MAX:
            raise UsageError(
                f"the step reaches too many objects, by way of {path[:200]}; pass it less"
            )
        self._seen[key] = (f"<{path}>", value)
        return visit(path, value, whole)

    def _visitor(self, value: Any) -> Callable[[str, Any, bool], str]:
        kinds: list[tuple[Any, Callable[[str, Any, bool], str]]] = [
            (torch.Tensor, self._tensor),
            (torch.nn.Module, self._module),
            (torch.optim.Optimizer, self._optimizer),
            (torch.GradScaler, self._scaler),
            (types.FunctionType, self._function),
            (type, self._class),
            (types.ModuleType, self._python_module),
            (dict | list | set | frozenset | collections.deque, self._container),
        ]
        # isinstance would believe a proxy's __class__.
        return next((visit for kind, visit in kinds if issubclass(type(value), kind)), self._other)

    def _items(self, path: str, kind: str, items: Iterable[tuple[Any, Any]], whole: bool) -> str:
        texts: list[str] = []
        items = list(items)
        # Other keys go by their place, which must not be taken for a key beside them.
        mark = "#" if any(isinstance(key, str | int) for key, _ in items) else ""
        for key, item in items:
            is_plain = isinstance(key, str | int)
            name = field_name(key) if is_plain else self._text(f"{path}.key", key, whole)
            inner = f"{path}.{name}" if is_plain else f"{path}.{mark}{len(texts)}"
            label = "" if type(key) is int and key == len(texts) else f"{name}="
            texts.append(label + self._text(inner, item, whole))
        return f"{kind}({', '.join(texts)})"

    def _container(self, path: str, value: Any, whole: bool) -> str:
        kind = self._class_of(value)
        if _code.is_user_module(type(value).__module__) and hasattr(value, "__dict__"):
            self._attributes(path, kind, value, True)
        if isinstance(value, dict):
            self.watch.dicts.append(value)
            # A field for each entry lets a miss name the one that changed.
            if 0 < len(value) <= 64 and all(isinstance(key, str) for key in value):
                for key, item in list(value.items()):
                    self.add(f"{path}.{field_name(key)}", item, whole)
                return f"{kind}({', '.join(value)})"
            return self._items(path, kind, value.items(), whole)
        if isinstance(value, list):
            self.watch.lists.append(value)
        else:
            self.watch.views.append(value)
        if isinstance(value, set | frozenset):
            return f"{kind}({sorted(self._text(f'{path}.item', item, whole) for item in value)})"
        return self._items(path, kind, enumerate(value), whole)

    def _host_data(self, path: str, kind: str, size: int, read: Callable[[], bytes]) -> str:
        if size > HOST_DATA_MAX:
            raise UsageError(
                f"the step reaches {path}, {size} bytes on the host that a graph can't read; "
                "pass what it needs of them as an input on the GPU"
            )
        self.watch.probes.append(read)
        return f"{kind} {_code.digest(read())}"

    def _tensor(self, path: str, value: torch.Tensor, whole: bool) -> str:
        _tensors.check_plain(path, value)
        if value.is_meta:
            return _tensors.describe(value)
        if not _tensors.on_gpu(value):
            flat: Callable[[], list[Any]] = lambda: value.detach().flatten().tolist()  # noqa: E731
            kind = f"{_tensors.describe(value)} on the host"
            if value.numel() == 1:
                kind += f" {flat()}"
            return self._host_data(path, kind, value.nbytes, lambda: repr(flat()).encode())
        if value.grad_fn is not None:
            return "a result of the last call"
        self.watch.tensors.append(value)
        self.watch.instances.append(value)
        self.watch.flagged[id(value)] = value
        self.watch.probes.append(lambda: (value.dtype, value.shape, value.stride()))
        offset = value.data_ptr() - self._arena
        if self._arena in _ARENAS and 0 <= offset < _STATE_BYTES:
            return f"{_tensors.describe(value)} at {offset} in the state"
        if path in self.extras or path in self._state_names.values():
            raise name_clash(path)
        self.extras[path] = value
        return _tensors.describe(value)

    def _hooks(self, holder: Any, names: Iterable[str]) -> list[tuple[str, Any]]:
        """A hook's key is a counter of the whole process, so only the order counts."""
        found = []
        for name in names:
            hooks = getattr(holder, name, None)
            if hooks is not None:
                self.watch.dicts.append(hooks)
            if hooks:
                found.append((name, tuple(hooks.values())))
        return found

    def _is_internal(self, attribute: str) -> bool:
        return attribute in MODULE_INTERNALS

    def _module(self, path: str, module: torch.nn.Module, whole: bool) -> str:
        attributes = vars(module)
        check_module(path, module)
        if "_orig_mod" in module._modules:
            context = attributes.get("dynamo_ctx")
            options = getattr(context, "compiler_config", None) or {}
            compiled = [name for name in _COMPILE_OPTIONS if options.get(name)]
            hooks = self._items(path, "", self._hooks(module, MODULE_HOOKS), True)
            return (
                f"{self._text(path, module._modules['_orig_mod'], True)} compiled{compiled}{hooks}"
            )
        self.watch.attribute(module, "__dict__")
        self.watch.dicts += [attributes, module._parameters, module._buffers, module._modules]
        for key, parameter in module._parameters.items():
            if parameter is not None and id(parameter) not in self._state_names:
                raise UsageError(
                    f"the step reaches the parameter {path}.{key}; add its module to `state`"
                )
        items = [item for item in attributes.items() if not self._is_internal(item[0])]
        items += [*module._parameters.items(), *module._buffers.items()]
        if isinstance(module, AveragedModel) and not _tensors.on_gpu(module.n_averaged):
            # It counts its updates on the host, which matters only to a step that makes them.
            items = [item for item in items if item[0] != "n_averaged"]
            count = dict.fromkeys(["n_averaged", "update_parameters"], module.n_averaged)
            self._by_name.append((path, count, set(), True))
        items += self._hooks(module, MODULE_HOOKS)
        for key, child in list(module._modules.items()):
            inner = f"{path}.{field_name(key)}"
            if child is not None and child.training != module.training:
                items.append((f"{key}.training", child.training))
            self._set(inner, self._text(inner, child, True))
        text = self._items(path, self._class_of(module), items, True)
        return f"{text} of {', '.join(module._modules)}" if module._modules else text

    def _own_attributes(self, path: str, holder: object, skipped: set[str]) -> None:
        """What the user has hung on one of PyTorch's objects, whose own names start with "_"."""
        private = {key for key in vars(holder) if key.startswith("_")}
        self._by_name.append((path, vars(holder), skipped | private, False))

    def _parameters(self) -> None:
        slots = self._inventory.parameters()
        for slot in slots:
            self.watch.flagged[id(slot.tensor)] = slot.tensor
            self.watch.instances.append(slot.tensor)
            self._own_attributes(slot.name, slot.tensor, set())
            for name, hooks in self._hooks(slot.tensor, _TENSOR_HOOKS):
                self.add(f"{slot.name}.{name}", hooks)
        # Until a tensor's first hook or attribute, there is nothing of it to watch.
        for slot, name in itertools.product(slots, _TENSOR_HOOKS):
            self.watch.attribute(slot.tensor, name)
        attributes = [vars(slot.tensor) for slot in slots]
        self.watch.probes.append(lambda: list(map(len, attributes)))

    def _optimizer(self, path: str, optimizer: torch.optim.Optimizer, whole: bool) -> str:
        if not any(optimizer is known for known in self._inventory.optimizers.values()):
            raise UsageError(f"the step reaches the optimizer {path}; add it to `state`")
        self.watch.attribute(optimizer, "__dict__")
        # load_state_dict replaces both.
        groups, state = (
            self.watch.entry(vars(optimizer), key) for key in ("param_groups", "state")
        )
        self.watch.lists.append(groups)
        self.watch.dicts += [state, *state.values()]
        for index, group in enumerate(groups):
            self._group(f"{path}.{index}", group)
        skipped = {"param_groups", "state", "defaults"}
        # A scheduler wraps the step only to note that it was called.
        wrapper = self.watch.entry(vars(optimizer), "step")
        if hasattr(wrapper, "_wrapped_by_lr_sched") and wrapper.__wrapped__ is type(optimizer).step:
            skipped.add("step")
        self._own_attributes(path, optimizer, skipped)
        self.watch.probes.append(vars(optimizer).__len__)
        kind = self._class_of(optimizer)
        return self._items(path, kind, self._hooks(optimizer, _STEP_HOOKS), True)

    def _group(self, path: str, group: dict[str, Any]) -> None:
        rates = {rate.key: rate for rate in self._inventory.rates if rate.group is group}
        self.watch.probes.append(group.__len__)
        self.watch.lists.append(self.watch.entry(group, "params"))
        names = [self._state_names[id(parameter)] for parameter in group["params"]]
        self._set(f"{path}.params", f"{len(names)} {_code.digest(repr(names).encode())}")
        self._by_name.append((path, group, set(group) - _rates.SCHEDULER_KEYS, True))
        for key in group:
            if key in rates:
                self.watch.probes += [rates[key].is_on_host, rates[key].baked]
                self.add(f"{path}.{key}", ("any", rates[key].baked()))
            elif key not in ("params", "param_names", *_rates.SCHEDULER_KEYS):
                self.add(f"{path}.{field_name(key)}", self.watch.entry(group, key))

    def _scaler(self, path: str, scaler: Any, whole: bool) -> str:
        settings = ["_enabled"]
        if scaler.is_enabled():
            if not any(scaler is known for known in self._inventory.scalers.values()):
                raise UsageError(f"the step reaches the GradScaler {path}; add it to `state`")
            settings += ["_scale", "_growth_tracker"]
            settings += ["_growth_factor", "_backoff_factor", "_growth_interval"]
            self.watch.probes.append(lambda: len(scaler._per_optimizer_states))
            self._set(f"{path}.updating", bool(scaler._per_optimizer_states))
        for key in settings:
            self.add(f"{path}.{key[1:]}", self.watch.entry(vars(scaler), key))
        return "GradScaler"

    def _library(self, module: str | None) -> None:
        package = (module or "").partition(".")[0]
        version = _code.library_version(package)
        if version is not None:
            self.code[f"library:{package}"] = version

    def _source(self, module: str | None, file: str | None, part: str) -> str:
        label = _code.file_label(module, file)
        self._files[label] |= {part, _code.file_digest(file) if file else ""}
        return label.removesuffix(".py").replace("/", ".")

    def _function(self, path: str, function: types.FunctionType, whole: bool) -> str:
        code, home = function.__code__, function.__globals__
        module, name = home.get("__name__"), function.__qualname__
        # Closures and lambdas share their names.
        self._functions[name] += 1
        if self._functions[name] > 1:
            name += f"#{self._functions[name]}"
        is_users = _code.is_user_file(code.co_filename) and _code.is_user_module(module)
        self._seen[id(function)] = (name, function)
        compiled = vars(function).get("_torchdynamo_orig_callable")
        # functools.wraps copies that attribute to the user's own wrapper.
        if compiled is not None and not is_users:
            return f"compiled({self._text(path, compiled, whole)})"
        prefix = field_name(name.replace(".<locals>", "")) if is_users else path
        # A library's decorator holds the user's function, and its own settings, in its closure.
        if is_users or "__wrapped__" in vars(function) or "<locals>" in name:
            for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                self.watch.cells.append(cell)
                if variable == "__class__" and isinstance(cell_value(cell), type):  # for super()
                    self._set(f"{prefix}.{variable}", self._lineage(cell_value(cell)))
                elif cell_value(cell) is not ABSENT:
                    self.add(f"{prefix}.{variable}", cell_value(cell), whole=not is_users)
        if not is_users:
            self._library(module)
            return name
        facts = _code.facts(code)
        # super().__init__ is no reason to take in every class's.
        self._words |= facts.words - {"__init__"} if code.co_name == "__init__" else facts.words
        for part in ("__code__", "__defaults__", "__kwdefaults__"):
            self.watch.attribute(function, part)
        if function.__kwdefaults__ is not None:
            self.watch.dicts.append(function.__kwdefaults__)
        label = self._source(module, code.co_filename, f"{name} {facts.digest}")
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        for key, value in (defaults | (function.__kwdefaults__ or {})).items():
            self.add(f"{prefix}.{key}", value, whole=False)
        self._by_name.append((prefix, vars(function), {"__wrapped__"}, False))
        for key in facts.globals:
            if self.watch.entry(home, key) is not ABSENT and not key.startswith("__"):
                self.add(f"{field_name(label)}.{key}", home[key], whole=False)
        for imported, level, taken in facts.imports:
            self._import(
                importlib.util.resolve_name("." * level + imported, home.get("__package__")), taken
            )
        return name

    def _import(self, name: str, taken: tuple[str, ...]) -> None:
        """On a hit the function isn't called, so what it imports may not have been imported."""
        package = name.partition(".")[0]
        if package in sys.stdlib_module_names:
            return
        with contextlib.suppress(ImportError):
            module = importlib.import_module(name)
            self._text(name, module, False)
            for child in taken:
                if not hasattr(module, child):
                    self._import(f"{name}.{child}", ())

    def _class_of(self, value: object) -> str:
        if _classes.can_be_swapped(type(value)):
            self.watch.instances.append(value)
        return self._lineage(type(value))

    def _class(self, path: str, kind: type, whole: bool) -> str:
        """The class itself is in reach, and not only an instance, so the step may make one."""
        self._seen[id(kind)] = (kind.__name__, kind)
        for base in (*_classes.lineage(kind), *_classes.lineage(type(kind))):
            if _code.is_user_module(base.__module__):
                for key, value in _classes.makers(base).items():
                    self.add(f"{field_name(base.__name__)}.{key}", value, whole=False)
        return self._lineage(kind)

    def _lineage(self, kind: type) -> str:
        for base in _classes.lineage(kind):
            if id(base) in self._kinds:
                continue
            self._kinds[id(base)] = base
            if not _code.is_user_module(base.__module__):
                self._library(base.__module__)
                if issubclass(base, torch.nn.Module):
                    self._patches(base.__name__, _classes.members(base))
                continue
            file = getattr(sys.modules.get(base.__module__), "__file__", None)
            names = [one.__qualname__ for one in _classes.lineage(base)]
            self._source(base.__module__, file, f"class {names}")
            self.watch.probes.append(functools.partial(_classes.lineage, base))
            self._class_members(base)
            self._class_of(base)
        return kind.__name__

    def _patches(self, path: str, members: dict[str, Any]) -> None:
        """The user's own functions, assigned to a library's class or module."""
        self.watch.namespaces.append(members)
        for key, value in list(members.items()):
            if type(value) is types.FunctionType and _code.is_user_file(value.__code__.co_filename):
                self.add(f"{path}.{key}", value)

    def _class_members(self, kind: type) -> None:
        """Methods that no reached code names are left out, with all that they would reach."""
        own = _classes.members(kind)
        # A metaclass's special methods make classes and their instances: see `_class`.
        is_meta = issubclass(kind, type)
        members = {
            key: value
            for key, value in own.items()
            if key not in _CLASS_INTERNALS and not (is_meta and key.startswith("__"))
        }
        called_unnamed = {
            key
            for key in members
            if (key.startswith("__") and inspect.isfunction(members[key]) and key != "__init__")
            or key in ("forward", "backward", "setup_context")
            or any(
                key in _classes.members(base)
                and not key.startswith("__")
                and not _code.is_user_module(base.__module__)
                for base in _classes.lineage(kind)
            )
        }
        self._words |= called_unnamed
        self.watch.namespaces.append(own)
        self._by_name.append((field_name(kind.__name__), members, set(), False))

    def _python_module(self, path: str, module: types.ModuleType, whole: bool) -> str:
        name = vars(module).get("__name__", "")
        self._seen[id(module)] = (f"module {name}", module)
        if _code.is_user_module(name):
            label = self._source(name, vars(module).get("__file__"), "")
            self._by_name.append((field_name(label), vars(module), set(), True))
        else:
            self._library(name)
        return f"module {name}"

    def _take_named(
        self, path: str, attributes: dict[str, Any], done: set[str], is_module: bool
    ) -> bool:
        reflects = not is_module and not self._words.isdisjoint(_REFLECTION)
        wanted = [key for key in attributes if (reflects or key in self._words) and key not in done]
        for key in wanted:
            done.add(key)
            value = self.watch.entry(attributes, key)
            if not key.startswith("__") or inspect.isfunction(value):
                self.add(f"{path}.{field_name(key)}", value, whole=False)
        return bool(wanted)

    def _parts(self, value: Any) -> Mapping[str, Any] | None:
        """What a wrapper wraps."""
        if isinstance(value, types.MethodType):
            return {"function": value.__func__, "of": value.__self__}
        if isinstance(value, types.MethodWrapperType | types.BuiltinMethodType):
            owner = getattr(value, "__self__", None)
            if not isinstance(owner, types.NoneType | types.ModuleType | type):
                return {"name": value.__name__, "of": owner}
        if isinstance(value, functools.partial):
            return {"function": value.func, "args": value.args, **value.keywords}
        if isinstance(value, staticmethod | classmethod):
            return {"function": value.__func__}
        if isinstance(value, property):
            return {"function": value.fget}
        if isinstance(value, functools.cached_property):
            return {"function": value.func}
        if isinstance(value, weakref.ref):
            return {"of": value()}
        if isinstance(value, torch.autocast):
            self.watch.probes.append(lambda: (value.fast_dtype, value._enabled))
            return {"device": value.device, "dtype": value.fast_dtype, "enabled": value._enabled}
        if isinstance(value, tuple):
            return dict(
                zip(getattr(value, "_fields", map(str, itertools.count())), value, strict=False)
            )
        package = type(value).__module__.partition(".")[0]
        # Triton's kernels and tuners, and functools' caches, also hold what they have compiled.
        for name in ("fn", "__wrapped__") if package in ("triton", "functools") else ():
            if hasattr(value, name):
                return {"function": getattr(value, name)}
        return {"value": value.value} if package == "triton" and hasattr(value, "value") else None

    def _other(self, path: str, value: Any, whole: bool) -> str:
        kind = self._class_of(value)
        home = type(value).__module__
        parts = self._parts(value)
        if parts is not None:
            return self._items(path, kind, parts.items(), whole)
        if home == "numpy" and hasattr(value, "tobytes"):
            shown = f"{kind} {value.dtype}{list(value.shape)} {value if value.size == 1 else ''}"
            return self._host_data(path, shown, value.nbytes, value.tobytes)
        if isinstance(value, types.BuiltinFunctionType) or home.startswith("torch._ops"):
            return str(getattr(value, "__name__", kind))
        if home in ("decimal", "fractions"):
            return repr(value)
        is_flags = isinstance(value, argparse.Namespace | types.SimpleNamespace)
        is_opaque = home.partition(".")[0] in sys.stdlib_module_names and home != "collections"
        # A step can't be called by another, so what it holds is beside the point.
        is_opaque |= home.startswith("megaaot.")
        if (is_opaque and not is_flags) or isinstance(value, logging.Logger):
            return kind
        return self._attributes(
            path, kind, value, whole or not (is_flags or _code.is_user_module(home))
        )

    def _attributes(self, path: str, kind: str, value: Any, whole: bool) -> str:
        for base in _classes.lineage(type(value)):
            for name, member in _classes.members(base).items():
                if isinstance(member, types.MemberDescriptorType) and not name.startswith("__"):
                    self.add(f"{path}.{name}", self.watch.attribute(value, name), whole)
        attributes = getattr(value, "__dict__", None)
        # One that is made as it is read would seem to change at every call.
        if attributes is getattr(value, "__dict__", None):
            self.watch.attribute(value, "__dict__")
        if isinstance(attributes, dict) and whole:
            self.watch.dicts.append(attributes)
            for key, item in list(attributes.items()):
                self.add(f"{path}.{field_name(key)}", item)
        elif isinstance(attributes, dict):
            self.watch.probes.append(attributes.__len__)
            self._by_name.append((path, attributes, set(), False))
        return kind
