"""Several processes that share one run. Process 0 is the leader, which alone writes files and prints."""

import contextlib
import dataclasses
import io
import os
import re
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jqsim.errors import Error
from jqsim.formats.arrays import to_npz

_HEARTBEAT_TIMEOUT = 30  # A process that is silent for this many seconds counts as dead.
# JAX aborts the process when it loses its coordinator, which leaves no chance to explain. So a small child process
# waits on a pipe from this one, and prints its argument if the pipe closes with nothing written to it.
_WATCHDOG = """import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
if not sys.stdin.read():
    print(sys.argv[1], file=sys.stderr)"""
_ERROR_MARK = b"!"  # A broadcast that starts with this holds an error's message, and not an .npz.


@dataclasses.dataclass(frozen=True)
class Cluster:
    """Where this process stands among the others. With the defaults, it works alone."""

    coordinator: str | None = None
    processes: int | None = None
    process_index: int | None = None
    detect_cluster: bool = False

    def check(self) -> None:
        address, count, index = self.coordinator, self.processes, self.process_index
        if None in (address, count, index) and not self.detect_cluster:
            raise Error("Several processes need --coordinator, --processes and --process-index, or those config keys.")
        if address is not None and not _is_address(address):
            raise Error(
                f"The coordinator {address!r} is not an address. Write it as HOST:PORT, such as 127.0.0.1:9911."
            )
        if (count is not None and count < 1) or not 0 <= (index or 0) < (count or 2**31):
            raise Error(f"There is no process {index} of {count}. Number them from 0 to one less than their count.")


def _is_address(text: str) -> bool:
    match = re.fullmatch(r"\S+:(\d{1,5})", text)
    return match is not None and 0 < int(match[1]) < 2**16


def is_leader() -> bool:
    return jax.process_index() == 0


def _is_lost_peer(error: BaseException) -> bool:
    """Whether JAX raised this because another process stopped answering."""
    return not isinstance(error, Error) and bool(re.search("gloo|nccl|coordination|heartbeat", str(error), re.I))


@contextlib.contextmanager
def joined(cluster: Cluster, way_out: str) -> Iterator[None]:
    """Do the enclosed work as one of the cluster's processes. Enter it before JAX computes anything.

    `way_out` tells the user what to do if another process is lost.
    """
    if cluster == Cluster():
        yield
        return
    cluster.check()
    message = f"jqsim: a process of this run has stopped, or could not be reached. {way_out}"
    watchdog = subprocess.Popen([sys.executable, "-I", "-c", _WATCHDOG, message], stdin=subprocess.PIPE)
    jax.config.update("jax_enable_preemption_service", False)  # That service would swallow SIGTERM.
    jax.config.update("jax_enable_compilation_cache", False)  # On a CPU, a cached collective can wait for ever.
    try:
        jax.distributed.initialize(
            cluster.coordinator,
            cluster.processes,
            cluster.process_index,
            cluster_detection_method=None if cluster.detect_cluster else "deactivate",
            coordinator_bind_address=cluster.coordinator,  # By default it would listen on every interface.
            heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT,
        )
        yield
        from_leader(dict)  # This makes the others wait until the leader has written the results.
    except BaseException as error:
        interrupted, lost_peer = isinstance(error, KeyboardInterrupt), _is_lost_peer(error)
        if isinstance(error, Error) or (isinstance(error, ValueError) and not jax.distributed.is_initialized()):
            print(f"jqsim: {error}", file=sys.stderr)
        elif not lost_peer and not interrupted:
            traceback.print_exc()
        watchdog.communicate(b"" if lost_peer else b"explained")
        sys.stdout.flush()
        os._exit(130 if interrupted else 2)  # An orderly exit would wait for the other processes.
    watchdog.communicate(b"done")


def from_leader(work: Callable[[], dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Call `work` in the leader, and return its arrays or raise its `Error` in every process. All must call this."""
    if jax.process_count() == 1:
        return work()
    from jax.experimental.multihost_utils import broadcast_one_to_all

    try:
        data = to_npz(work()) if is_leader() else b""
    except Error as error:
        data = _ERROR_MARK + str(error).encode(errors="backslashreplace")
    size = int(broadcast_one_to_all(np.int32(len(data))))
    data = np.asarray(broadcast_one_to_all(np.frombuffer(data.ljust(size), np.uint8)), np.uint8).tobytes()
    if data.startswith(_ERROR_MARK):
        raise Error(data.removeprefix(_ERROR_MARK).decode())
    return dict(np.load(io.BytesIO(data)))
