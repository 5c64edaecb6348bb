"""Turns the log of traced calls into a read list, or into a refusal.

The list is right only if the walk, following it, reaches everything that the calls used. So the
walk is made here, and what it leaves out is either searched for or refused.
"""

import collections
import contextlib
import gc
import logging
import os
import sys
import types
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch import _compat, _tensors
from megaaot.torch._calls.trees import field_name
from megaaot.torch._key import authors, binaries, classes, code, imports, natives, reading, values
from megaaot.torch._key.authors import Author
from megaaot.torch._key.guard import ABSENT
from megaaot.torch._key.places import Write
from megaaot.torch._key.read_list import ReadList
from megaaot.torch._key.tracing import compiled
from megaaot.torch._key.tracing.observe import Observer
from megaaot.torch._key.walk import is_vouched

_SEARCHED_MAX, _TRAIL_MAX = 300_000, 8

Target = int  # the id of an object, or of a function's code


def refusal(text: str, name: str) -> UsageError:
    return UsageError(
        f"{text}. Do that outside the step, and pass in what it needs as an argument. If it can't "
        f"affect what the GPU computes, say so with vouch=[{name!r}]"
    )


def raise_any(refusals: dict[str, str], vouched: tuple[str, ...]) -> None:
    for name, text in refusals.items():
        if not is_vouched(name, vouched):
            raise refusal(text, name)


def _label_of_cached(function: Any) -> str:
    inner = getattr(function, "__wrapped__", function)
    return code.label_of(inner) if type(inner) is types.FunctionType else str(inner.__name__)


def _needs_path(value: Any) -> bool:
    is_named = callable(value) and values.name_of(value)
    return not is_named and not isinstance(value, (*natives.SELF_EVIDENT, tuple, logging.Logger))


def _is_numpys(scope: dict[str, Any]) -> bool:
    """NumPy's C calls many of its Python functions. Those count by its version."""
    return str(scope.get("__name__")).partition(".")[0] == "numpy"


def _must_be_reached(value: Any) -> bool:
    """Whether the walk has to reach a value that was used. Code and constants count otherwise."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        # A graph can't use one on the GPU that is outside the arena, and is refused for that.
        return not _tensors.on_gpu(value) and not value.is_meta
    if issubclass(kind, type | types.FunctionType | types.ModuleType | tuple | frozenset):
        return False
    if issubclass(kind, (*natives.SELF_EVIDENT, *natives.INERT, *natives.BUILTINS)):
        return False
    is_machinery = authors.of_class(kind) is Author.MACHINERY or kind is natives.CACHED_FUNCTION
    return not is_machinery and natives.parts(value) is None


def held_by(objects: list[Any]) -> dict[Target, Any]:
    """These objects and all that they hold, short of modules, classes and functions' globals."""
    found: dict[Target, Any] = {}
    waiting = list(objects)
    while waiting and len(found) < _SEARCHED_MAX:
        one = waiting.pop()
        if id(one) in found or isinstance(one, types.ModuleType | type):
            continue
        found[id(one)] = one
        if type(one) is types.FunctionType:
            waiting += [one.__code__, *(one.__closure__ or ())]
        elif type(one) is types.GeneratorType:
            local = one.gi_frame.f_locals.values() if one.gi_frame else ()
            waiting += [one.gi_code, *local]
        elif not isinstance(one, torch.Tensor):
            waiting += gc.get_referents(one)
    return found


class _ListBuilder:
    def __init__(self, observer: Observer, writes: list[Write]) -> None:
        self._observer, self._writes = observer, writes
        self._log, self._reads = observer.log, observer.log.reads

    def reach_all(self) -> None:
        """Walks the list, adds to it what that shows to be missing, and repeats until it stays."""
        while True:
            before = self._progress()
            self._walk()
            self._add_kernels()
            self._add_questions()
            self._add_replaced()
            self._reads.reread = {self._paths.get(id(one), "") for one in self._log.reread} - {""}
            if self._progress() == before:
                self._find_hidden()
            if self._progress() == before:
                return

    def _progress(self) -> object:
        return self._reads.to_json(), sum(keys is None for keys in self._log.dict_keys.values())

    def _walk(self) -> None:
        self._reads.keys.clear()
        self._walker = reading.new_walker(self._reads, self._observer.roots)
        self._walker.choose_keys, self._walker.on_attribute = self._choose_keys, self._on_attribute
        reading.walk(self._walker, self._observer.roots)
        self._paths = reading.paths_of(self._walker.objects)

    def _choose_keys(self, path: str, holder: dict[Any, Any]) -> None:
        if (keys := self._log.dict_keys.get(id(holder))) is not None:
            self._reads.keys[path] = keys

    def _on_attribute(self, name: Any, value: Any) -> None:
        """Compiled code is used again for other objects, with no record of the keys that it reads
        there. So a dict beneath an attribute that Dynamo read counts whole, unless all share it."""
        waiting, seen = [value] if name in self._log.dynamo_names else [], set()
        while waiting:
            one = waiting.pop()
            if (
                isinstance(one, dict | list | tuple)
                and id(one) not in seen
                and one is not sys.modules
            ):
                seen.add(id(one))
                if id(one) in self._log.dict_keys and id(one) not in self._log.shared:
                    self._log.dict_keys[id(one)] = None
                waiting += dict.values(one) if isinstance(one, dict) else one

    def _add_kernels(self) -> None:
        for one in self._walker.objects.values():
            if classes.label(type(one)).startswith("triton.") and hasattr(one, "src"):
                source = vars(one).get("fn")
                is_function = type(source) is types.FunctionType
                if (
                    is_function
                    and authors.of_file(source.__code__.co_filename) is not Author.MACHINERY
                ):
                    compiled.log_source(source, self._log)

    def _add_questions(self) -> None:
        def known(value: Any) -> Any:
            is_named = callable(value) and values.name_of(value)
            is_known = id(value) in self._paths and not is_named
            return ["object", self._paths[id(value)]] if is_known else None

        questions = self._observer.interpreter.questions
        for key, question in list(questions.items()):
            given = (question.function, *question.args, *question.kwargs.values())
            if all(id(one) in self._paths for one in filter(_needs_path, given)):
                with contextlib.suppress(values.UnstorableError):
                    tree = question.to_json(known)
                    self._reads.questions += [] if tree in self._reads.questions else [tree]
                    del questions[key]

    def _add_replaced(self) -> None:
        for write in self._writes:
            holder, how, key = write.place
            has_tensor = any(map(torch.is_tensor, _compat.tree_leaves(write.new)))
            if id(holder) in self._paths and how != "contents" and has_tensor:
                suffix = "" if how == "cell" else f".{field_name(key)}"
                self._reads.replaced.add(self._paths[id(holder)] + suffix)

    def _hidden(self) -> set[Target]:
        """What the calls used, and the walk didn't reach."""
        log, functions = self._log, self._observer.functions
        hidden: set[Target] = {
            number
            for number, use in log.used.items()
            if use.is_users and _must_be_reached(use.value)
        }
        for number, kind in log.kinds.items():
            if number in log.old and authors.of_class(kind) in authors.TRACED:
                hidden |= {number} if classes.can_change(kind) else set()
        hidden -= self._paths.keys() | log.journal.owners.keys()
        # An operator's schema and tags, which a `__torch_dispatch__` reads, go with its name.
        hidden -= {id(part) for one in log.operators.values() for part in _compat.traits_of(one)}
        hidden |= {
            number
            for number, ran in functions.items()
            if authors.of_code(ran.body, ran.scope) is Author.USER and not _is_numpys(ran.scope)
        }
        # A function that the call makes is in the code of the one that makes it, and so is the text
        # that `eval` is given.
        waiting = [ran[:2] for ran in functions.values() if ran.body.co_name == "<module>"]
        reached = (one for one in self._walker.objects.values() if type(one) is types.FunctionType)
        waiting += [(one.__code__, one.__globals__) for one in reached]
        while waiting:
            body, scope = waiting.pop()
            if code.tag(body, scope) in self._reads.ran:
                hidden.discard(id(body))
                waiting += [(inner, scope) for inner in code.nested(body)]
        return hidden - held_by(self._walker.vouched_objects).keys()

    def _is_fatal(self, target: Target) -> bool:
        """Whether not reaching it is a refusal. For a class, its members that ran decide that."""
        return target not in self._log.kinds

    def _named_trail(self, target: Target) -> list[Any] | None:
        """A trail from its module by its name, for a class or a function that a compiler ran."""
        name: list[str] | None = None
        if target in self._observer.functions:
            body, scope, only_compiled = self._observer.functions[target]
            if only_compiled:
                name = [str(scope.get("__name__")), getattr(body, "co_qualname", body.co_name)]
        elif target in self._log.kinds:
            name = values.name_of(self._log.kinds[target])
        if name is None or "<" in name[1] or name[0] not in sys.modules:
            return None
        return [f"module {code.module_name(name[0])}", *(f".{part}" for part in name[1].split("."))]

    def _find_hidden(self) -> None:
        """Searches beneath the reached objects for those that only C or a compiler fetched."""
        hidden, trails = self._hidden(), self._reads.trails
        count, objects = len(trails), self._walker.objects
        skipped = set(map(id, self._walker.vouched_objects))
        waiting = collections.deque(
            ([p], one) for p, one in objects.items() if id(one) not in skipped
        )
        seen = set(self._paths)
        while waiting and len(seen) < _SEARCHED_MAX and any(map(self._is_fatal, hidden)):
            trail, holder = waiting.popleft()
            if isinstance(holder, types.ModuleType) or len(trail) > _TRAIL_MAX:
                continue
            for step, one in reading.neighbours(holder):
                if id(one) in seen or type(one) in natives.SCALARS:
                    continue
                seen.add(id(one))
                target = id(one.__code__ if type(one) is types.FunctionType else one)
                if target in hidden and [*trail, step] not in trails:
                    trails.append([*trail, step])
                    hidden.discard(target)
                else:
                    waiting.append(([*trail, step], one))
            # The walk may reach the rest through what has been found.
            if len(trails) > count:
                return
        if len(trails) == count:
            named = filter(None, map(self._named_trail, hidden))
            trails += sorted(trail for trail in named if trail not in trails)

    def check(self) -> None:
        log, found = self._log, dict(self._log.refusals)
        for problem in self._walker.problems:
            if problem.value is ABSENT:
                raise UsageError(problem.text)
            is_advanced = any(problem.value is one for one in log.advanced)
            if (use := log.used.get(id(problem.value))) is not None and not is_advanced:
                kind = type(problem.value).__qualname__
                found[problem.path] = f"{use.line} uses {problem.path} ({kind}), {problem.text}"
        for number, kept in log.snapshots.items():
            if number in self._paths and kept.has_changed():
                path = self._paths[number]
                found[path] = f"{log.used[number].line} changes {path}, which a graph can't do"
        found |= dict(map(self._hidden_refusal, sorted(filter(self._is_fatal, self._hidden()))))
        for label, line in self._unasked().items():
            found[label] = f"{line} gets a result of {label} that megaaot can't ask for again"
        raise_any(found, self._observer.roots.vouched)

    def _hidden_refusal(self, target: Target) -> tuple[str, str]:
        why = "which only C code holds, so megaaot can't find it again"
        if target in self._log.used:
            use = self._log.used[target]
            name = classes.label(type(use.value))
            return name, f"{use.line} uses a {name}, {why}"
        body, scope, _ = self._observer.functions[target]
        label = code.label(body, scope)
        return label, (
            f"{body.co_filename}:{body.co_firstlineno}: the step runs {label}, {why} (an "
            "operator's kernel is found if it is registered after megaaot.torch is imported)"
        )

    def _unasked(self) -> dict[str, str]:
        """The cached functions whose results were used, neither asked for nor seen to be made."""
        interpreter = self._observer.interpreter
        ran = {tag.partition(" ")[0] for tag in self._reads.ran}
        found = {k: line for k, line in interpreter.unanswered.items() if k not in ran}
        found |= {
            _label_of_cached(one.function): one.line for one in interpreter.questions.values()
        }
        for one in self._walker.objects.values():
            if type(one) is natives.CACHED_FUNCTION and id(one) not in interpreter.called_caches:
                before = self._observer.cache_calls.get(id(one), sys.maxsize)
                is_users = authors.of_module(str(one.__module__)) is Author.USER
                if is_users and sum(one.cache_info()[:2]) > before:
                    found.setdefault(_label_of_cached(one), "the step")
        return found


def read_list(observer: Observer, writes: list[Write]) -> ReadList:
    """The calls' writes must have been undone. `writes` are those that a launch is to repeat."""
    observer.add_earlier_reads()
    reads = observer.log.reads
    reads.optimizers = observer.roots.inventory.optimizers.choices
    own = tuple(f"{namespace}::" for namespace in _compat.OWN_OPERATORS)
    reads.operators = {one for one in reads.operators if not one.startswith(own)}
    for path in binaries.suppliers(reads.operators, observer.interpreter.extensions):
        reads.binaries.add(os.path.basename(path))
        reads.variables |= binaries.variables_in(path)
    # PyTorch imports its parts as they are needed, and recording needs more of them than a hit.
    reads.imports |= {name for name in reads.modules if name.startswith("torch.")}
    imports.drop_found_names(reads)
    if any(_is_numpys(ran.scope) and not ran.only_compiled for ran in observer.functions.values()):
        reads.modules["numpy"].add("__version__")
    builder = _ListBuilder(observer, writes)
    builder.reach_all()
    builder.check()
    return ReadList.from_json(reads.to_json())
