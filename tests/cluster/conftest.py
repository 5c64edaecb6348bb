"""A small cluster on one machine: nodes with caches of their own, mounts, and injected faults."""

import copy
import ctypes
import functools
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

HERE = Path.cwd() / "tests/cluster"
LIBC = ctypes.CDLL(None, use_errno=True)
CLONE_NEWNS, PR_SET_PDEATHSIG = 0x20000, 1
# Each mount remembers names, absent names, attributes and pages, as an NFS client does.
CACHING = "attr_timeout=300,entry_timeout=300,negative_timeout=300,kernel_cache"


def succeeds(*words):
    return shutil.which(words[0]) and subprocess.run(words, capture_output=True).returncode == 0


def die_with_parent():
    LIBC.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


@functools.cache
def enter_private_mounts():
    """So that no mount outlives the tests, however they end."""
    return LIBC.unshare(CLONE_NEWNS) == 0 and succeeds("mount", "--make-rprivate", "/")


class Mounts:
    def __init__(self, directory, env):
        self.env = env
        self.directory = directory
        self.places = []
        self.servers = {}

    def place(self):
        place = self.directory / f"mount{len(self.places)}"
        place.mkdir()
        return place

    def remote(self, source, *options):
        """Another host's view of `source`."""
        if not shutil.which("bindfs") or not os.access("/dev/fuse", os.R_OK | os.W_OK):
            pytest.skip("needs bindfs and /dev/fuse")
        source.mkdir(exist_ok=True)
        place = self.place()
        words = ["bindfs", "-f", "-o", ",".join([CACHING, *options]), source, place]
        server = self.servers[place] = subprocess.Popen(words, preexec_fn=die_with_parent)
        self.places.append(place)
        while not place.is_mount():
            assert server.poll() is None
            time.sleep(0.01)
        return place

    def hanging(self, source):
        # LeakSanitizer stops every thread at exit, and would wait for ever for one that is stuck.
        self.env["ASAN_OPTIONS"] = "detect_leaks=0"
        place = self.remote(source)
        self.servers[place].send_signal(signal.SIGSTOP)
        os.waitpid(self.servers[place].pid, os.WUNTRACED)
        return place

    def mount(self, *options, at=None):
        place = at or self.place()
        subprocess.run(["mount", *options, place], check=True)
        self.places.append(place)
        return place

    def close(self):
        for server in self.servers.values():
            server.kill()
            server.wait()
        for place in reversed(self.places):
            subprocess.run(["umount", "--lazy", "--no-canonicalize", place], check=False)


@pytest.fixture
def mounts(tmp_path, megaaot):
    if not enter_private_mounts():
        pytest.skip("needs the right to mount")
    mounts = Mounts(tmp_path, megaaot.env)
    yield mounts
    mounts.close()


@pytest.fixture
def local_disk(mounts):
    """Where a default cache moves to, with the real /var/tmp out of sight."""
    if any(path.resolve().is_relative_to("/var/tmp") for path in (mounts.directory, Path())):
        pytest.skip("runs from /var/tmp")
    place = mounts.mount("-t", "tmpfs", "none", at=Path("/var/tmp"))
    return place / f"megaaot-{os.geteuid()}"


class Users:
    """Runs the command as other users, in a directory that they can reach."""

    GROUP = 61000

    def __init__(self, megaaot, place):
        self.place = place
        self.command = copy.copy(megaaot)
        self.command.program = shutil.copy(megaaot.program, place)
        self.command.directory = place
        self.command.env = megaaot.env | {"MEGAAOT_EVENTS": None, "XDG_CACHE_HOME": None}

    def directory(self, name, owner, mode):
        path = self.place / name
        path.mkdir()
        os.chown(path, owner, self.GROUP)
        path.chmod(mode)
        return path

    def run(self, user, *words, env=None, **more):
        """All but root are in GROUP. Each has a local cache of its own, unless told otherwise."""
        who = {"user": user, "group": user, "extra_groups": [self.GROUP]} if user else {}
        env = {"MEGAAOT_CACHE": self.place / f"cache{user}"} | (env or {})
        return self.command(*words, env=env, **({"umask": 0o022} | who | more))


@pytest.fixture
def users(megaaot, mounts, manifest):
    """Its directory has `shared`, with three bundles, and their lock file `tiny.lock`."""
    users = Users(megaaot, mounts.mount("-t", "tmpfs", "none", at=Path("/mnt")))
    users.directory("shared", 0, 0o2770)
    users.run(0, "build", manifest, "--set", "n=1,2,3", "--shared", "shared")
    return users


@pytest.fixture
def shared(tmp_path):
    return tmp_path / "shared"


@pytest.fixture
def node(megaaot, shared):
    """Makes a command with an empty local cache, on `shared` unless directories are given."""
    made = []

    def make(*roots, program=None):
        command = copy.copy(megaaot)
        command.cache = megaaot.directory / f"node{len(made)}"
        command.events_file = command.cache.with_suffix(".jsonl")
        command.program = HERE / program if program else megaaot.program
        command.env = megaaot.env | {
            "MEGAAOT_CACHE": command.cache,
            "MEGAAOT_EVENTS": command.events_file,
            "MEGAAOT_SHARED": ":".join(map(str, roots or [shared])),
        }
        made.append(command)
        return command

    return make


@pytest.fixture
def client(node):
    """The same, but it runs client.c."""
    return functools.partial(node, program="client")


# LeakSanitizer can't work in a process that is being traced.
TRACED = ["env", "ASAN_OPTIONS=detect_leaks=0"]


@pytest.fixture
def tamper():
    """Makes a `prefix` from the options of tamper.c."""
    if not succeeds(*TRACED, HERE / "tamper", "-c", "link", "--", "true"):
        pytest.skip("needs ptrace")
    return lambda *options: [*TRACED, HERE / "tamper", *options, "--"]


@pytest.fixture
def strace():
    """Makes a `prefix` that logs every call, with the paths of descriptors, to FILE.THREAD."""
    if not succeeds("strace", "true"):
        pytest.skip("needs strace")
    return lambda file, *options: [*TRACED, "strace", "-ff", "-qq", "-y", "-o", file, *options]


@pytest.fixture
def flip():
    """Damages a file as a bad disk would: its size and times stay."""

    def damage(path):
        before, data = path.stat(), bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    return damage


@pytest.fixture
def age():
    def make_old(path, days):
        os.utime(path, (time.time() - days * 86400,) * 2)

    return make_old


@pytest.fixture
def manifest(tmp_path):
    """One quick compile serves any number of bundles, which `--set n=...` chooses."""
    (tmp_path / "fill.cu").write_text('extern "C" __global__ void fill(float *x) { *x = 1; }\n')
    path = tmp_path / "tiny.yaml"
    path.write_text(
        "name: tiny\n"
        "dims: {n: 1}\n"
        "kernels: {fill: {source: fill.cu}}\n"
        "buffers: {output: {x: 'f32[n]'}}\n"
        "graphs: {step: [{launch: fill(out x), grid: 1, block: 1}]}\n"
    )
    return path
