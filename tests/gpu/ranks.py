"""Starts several real NCCL ranks on one GPU. That proves correctness, and nothing about speed."""

import contextlib
import subprocess
import time


def rank_env(rank, size):
    """What torchrun sets. NCCL lets ranks share a GPU if it takes them for different hosts."""
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(size),
        "LOCAL_RANK": "0",
        "NCCL_HOSTID": f"host{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_DEBUG": "WARN",
        "NCCL_DEBUG_FILE": f"rank{rank}.nccl",
    }


def run_ranks(command, size, *arguments, env=None, code=0, timeout=120):
    """Runs `size` copies of the `megaaot` fixture's program, and returns how each ended.

    `env` adds to the environment, and may be a function of the rank. Every exit code must be
    `code`, unless that is None. For `megaaot run`, pass "--id-file=id" among the arguments.
    """
    deadline = time.monotonic() + timeout
    logs = [[command.directory / f"rank{r}.{end}" for end in ("out", "err")] for r in range(size)]
    processes = []
    try:
        for rank, (out, err) in enumerate(logs):
            own = rank_env(rank, size) | {"MEGAAOT_RANK_TIMEOUT": timeout / 2}
            own |= env(rank) if callable(env) else env or {}
            with out.open("w") as stdout, err.open("w") as stderr:
                processes.append(command.start(*arguments, env=own, stdout=stdout, stderr=stderr))
        with contextlib.suppress(subprocess.TimeoutExpired):
            for process in processes:
                process.wait(max(deadline - time.monotonic(), 0))
    finally:
        hung = [rank for rank, process in enumerate(processes) if process.poll() is None]
        for process in processes:
            process.kill()
            process.wait()
    results = [
        subprocess.CompletedProcess(arguments, process.returncode, out.read_text(), err.read_text())
        for process, (out, err) in zip(processes, logs, strict=True)
    ]
    report = "".join(
        f"\n--- rank {rank} ended with {result.returncode}\n{result.stdout}{result.stderr}"
        for rank, result in enumerate(results)
    )
    for log in sorted(command.directory.glob("rank*.nccl")):
        report += f"\n--- {log.name}\n{log.read_text()}"
    assert not hung, f"ranks {hung} still ran after {timeout} s{report}"
    assert code is None or all(result.returncode == code for result in results), report
    return results
