"""The driver's commands. Results go to descriptor 3, in the encoding of base/codec.h.

gather TARGETS MILLISECONDS FILE DIRECTORY...
    Gives the interpreter, the description that enters the revision, and a request that has it
    beside where everything was found. The import may take that long.
compile TARGET OPTION...
    Takes that request as its input, and gives a UnitResult (unit.h).

TARGETS is every target's number, as in 80,86. The description must hold for them all, since builds
for different targets share a revision.
"""

import contextlib
import json
import os
import signal
import sys
import tempfile
import traceback
from types import ModuleType
from typing import IO, Any, NoReturn

from . import gpu
from .codec import encode
from .compiler import DEFAULT_OPTIONS, describe_compiler, digest, gpu_target, import_triton, settle
from .errors import UnusableError
from .parameters import Request, declare, specialise
from .reach import reach_of_parameters
from .source import Source, library_of
from .values import Description
from .watch import watching

UNIT_COMPILED, UNIT_IS_UNUSABLE = 0, 3
YEAR = 365 * 86400  # a timer can't be set to just any time


def kernels_in(triton: Any, module: ModuleType) -> dict[str, Any]:
    """Under any autotuner or heuristics, whose choices the manifest makes."""
    found = {}
    for name, value in list(vars(module).items()):
        function = value
        while isinstance(function, triton.runtime.Autotuner | triton.runtime.Heuristics):
            function = function.fn
        if isinstance(function, triton.JITFunction):
            found[name] = function
    return found


def describe(triton: Any, source: Source, module: ModuleType, targets: list[int]) -> dict[str, str]:
    """A digest for each kernel that can be described, and under "" one of all that they share."""
    settle(triton)
    digests = {}
    for name, kernel in kernels_in(triton, module).items():
        # One that isn't asked for mustn't keep the others from building.
        with contextlib.suppress(Exception):
            digests[name] = Description(triton, kernel).digest
    shared = repr(sorted(source.texts.items())) + describe_compiler(triton, targets)
    return digests | {"": digest(shared)}


class Branches:
    """Goes on in a process for each target, from the first time that the file asks for the target.

    What came before, such as importing PyTorch, is then done once. Most files never ask.
    """

    def __init__(self, targets: list[int]) -> None:
        self.targets = targets
        self.target: int | None = None
        self.results: dict[int, IO[bytes]] = {}
        self.children: list[int] = []

    def ask(self) -> int:
        if self.target is None:
            self.results = {sm: tempfile.TemporaryFile() for sm in self.targets}  # noqa: SIM115
            left, _ = signal.getitimer(signal.ITIMER_REAL)
            for sm in self.targets[1:]:
                self.target = sm
                self.children.append(os.fork())
                if self.children[-1] == 0:
                    signal.setitimer(signal.ITIMER_REAL, left)  # a fork doesn't keep it
                    return self.target
            self.target = self.targets[0]
        return self.target

    def join(self, result: object) -> dict[str, object]:
        """Returns in the first process alone, with the result for each target, or for "any"."""
        if self.target is None:
            return {"any": result}
        os.write(self.results[self.target].fileno(), json.dumps(result).encode())
        if self.target != self.targets[0]:
            os._exit(0)
        for child in self.children:
            with contextlib.suppress(ChildProcessError):  # if SIGCHLD is ignored
                os.waitpid(child, 0)
        for file in self.results.values():
            file.seek(0)
        # A process that died leaves nothing, and then so does a compile for its target.
        return {str(sm): json.loads(file.read() or "{}") for sm, file in self.results.items()}


def gather(numbers: str, milliseconds: str, path: str, *include: str) -> bytes:
    targets = list(map(int, numbers.split(",")))
    request = {"directory": os.getcwd(), "path": list(sys.path), "targets": targets}
    triton = import_triton()
    # A fault in the tools is the machine's, and is reported as such.
    describe_compiler(triton, targets)
    source, branches = Source(path, list(include)), Branches(targets)
    gpu.stand_in(triton, branches.ask)
    signal.signal(signal.SIGALRM, lambda *_: sys.exit("out of time"))
    try:
        signal.setitimer(signal.ITIMER_REAL, min(int(milliseconds) / 1000, YEAR))
        digests = describe(triton, source, source.load(), targets)
    except (Exception, SystemExit):
        digests = {}  # A compile meets the same error or time limit, and reports it.
    signal.setitimer(signal.ITIMER_REAL, 0)
    described = branches.join(digests)
    description = json.dumps(described, sort_keys=True)
    whole = request | {"file": path, "include": include, "described": described}
    return encode(sys.executable, description, json.dumps(whole))


def load(source: Source) -> ModuleType:
    try:
        return source.load()
    except (Exception, SystemExit) as error:
        cure = source.cure_for(error) or (gpu.CURE if gpu.is_about_a_gpu(error) else None)
        if cure:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise UnusableError(f"{cure}. At {source.place_of(error)} it gives {cause}") from None
        fail(error)


def fail(error: BaseException) -> NoReturn:
    """Prints the traceback without the frames of Python, Triton and this package."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not library_of(frame.filename)]
    sys.exit("".join(report.format()).rstrip())


def compile_in(folder: str, sm: int, words: tuple[str, ...]) -> bytes:
    gathered = json.load(sys.stdin)
    os.chdir(gathered["directory"])
    sys.path[:] = gathered["path"]
    triton = import_triton()
    request, source = Request(triton, words), Source(gathered["file"], gathered["include"])
    gpu.stand_in(triton, lambda: sm)
    module = load(source)
    kernels = kernels_in(triton, module)
    if request.function not in kernels:
        raise UnusableError(
            f"it has no @triton.jit function '{request.function}', only {sorted(kernels)}"
        )
    now = describe(triton, source, module, gathered["targets"])
    function = kernels[request.function]
    description = Description(triton, function)
    before = gathered["described"].get("any") or gathered["described"].get(str(sm), {})
    if any(now[name] != before.get(name) for name in ("", request.function)):
        raise UnusableError(
            "two imports of it gave the kernel different code or constants. If a file was saved "
            "meanwhile, build again; if a value comes from the time or from chance, give it under "
            "`defines`; if the import takes about as long as --time-limit, raise that"
        )
    specialised = specialise(triton, function, request)
    specialised.make_ir = watching(triton, description.code)(specialised.make_ir)
    # Triton's cache starts empty, so its key needn't take a second to hash Triton.
    triton.knobs.cache.dir = folder
    triton.runtime.cache.triton_key = lambda: ""
    kernel = triton.compile(specialised, gpu_target(triton, sm), DEFAULT_OPTIONS | request.options)
    facts = kernel.metadata
    if facts.global_scratch_size or facts.profile_scratch_size:
        raise UnusableError("it needs Triton's allocator, as tl.make_tensor_descriptor does")
    are_pointers = [bool(parameter.pointee) for parameter in request.signature]
    prototype = declare(
        function, request, reach_of_parameters(triton, kernel, are_pointers, folder)
    )
    start = encode(UNIT_COMPILED, "", 1, facts.name)
    return start + prototype + encode(facts.shared, kernel.asm["cubin"])


def compile_unit(target: str, *words: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="megaaot-") as folder:
        try:
            return compile_in(folder, int(target[3:].rstrip("af")), words)
        except Exception as error:
            # Triton wraps an error once for each function that it was inside.
            causes: list[BaseException] = [error]
            while cause := causes[-1].__cause__:
                causes.append(cause)
            if isinstance(causes[-1], UnusableError):
                return encode(UNIT_IS_UNUSABLE, str(causes[-1]), 0, b"")
            if not isinstance(error, __import__("triton").TritonError):
                fail(error)
            sys.exit("\n".join(map(str, causes)))


def main(command: str, *words: str) -> None:
    # Triton's message about a kernel that calls os.environ.get would print every variable.
    type(os.environ).__repr__ = lambda _: "os.environ"  # type: ignore[method-assign]
    result = (gather if command == "gather" else compile_unit)(*words)
    with open(3, "wb") as output:
        output.write(result)
    sys.stdout.flush()
    sys.stderr.flush()
    # The user's file may have left threads that would keep the process from ending.
    os._exit(0)
