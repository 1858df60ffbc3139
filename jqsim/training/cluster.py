"""Several processes that share one piece of work."""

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

_SILENCE = 30  # Seconds without a heartbeat, after which a process counts as dead.
# JAX aborts when it loses its coordinator, so the last word comes from a child that outlives this process.
_LAST_WORD = """import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.stdin.read() or print(sys.argv[1], file=sys.stderr)"""


@dataclasses.dataclass(frozen=True)
class Cluster:
    coordinator: str | None = None
    processes: int | None = None
    process_index: int | None = None
    detect_cluster: bool = False

    def check(self) -> None:
        address, count, index = self.coordinator, self.processes, self.process_index
        if None in (address, count, index) and not self.detect_cluster:
            raise Error("Several processes need --coordinator, --processes and --process-index, or those config keys.")
        if address is not None and not ((port := re.fullmatch(r"\S+:(\d{1,5})", address)) and 0 < int(port[1]) < 2**16):
            raise Error(
                f"The coordinator {address!r} is not an address. Write it as HOST:PORT, such as 127.0.0.1:9911."
            )
        if (count is not None and count < 1) or not 0 <= (index or 0) < (count or 2**31):
            raise Error(f"There is no process {index} of {count}. Number them from 0 to one less than their count.")


def leads() -> bool:
    """Whether this is the process that writes and prints."""
    return jax.process_index() == 0


@contextlib.contextmanager
def joined(cluster: Cluster, way_out: str) -> Iterator[None]:
    """Do the work as one of the cluster's processes, if there is one. Call it before any computation."""
    if cluster == Cluster():
        yield
        return
    cluster.check()
    lost = f"jqsim: a process of this run has stopped, or could not be reached. {way_out}"
    watcher = subprocess.Popen([sys.executable, "-I", "-c", _LAST_WORD, lost], stdin=subprocess.PIPE)
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    jax.config.update("jax_enable_compilation_cache", False)  # A collective from there can wait for ever on a CPU.
    try:
        jax.distributed.initialize(
            cluster.coordinator,
            cluster.processes,
            cluster.process_index,
            cluster_detection_method=None if cluster.detect_cluster else "deactivate",
            coordinator_bind_address=cluster.coordinator,  # By default it would listen on every interface.
            heartbeat_timeout_seconds=_SILENCE,
        )
        yield
        from_leader(dict)  # The others stay until the results are written.
    except BaseException as error:
        peer = re.search("gloo|nccl|coordination|heartbeat", str(error), re.IGNORECASE) and not isinstance(error, Error)
        if isinstance(error, Error) or (isinstance(error, ValueError) and not jax.distributed.is_initialized()):
            print(f"jqsim: {error}", file=sys.stderr)
        elif not peer and not isinstance(error, KeyboardInterrupt):
            traceback.print_exc()
        watcher.communicate(b"" if peer else b"said")
        sys.stdout.flush()
        os._exit(130 if isinstance(error, KeyboardInterrupt) else 2)  # An orderly exit would wait for the others.
    watcher.communicate(b"done")


def from_leader(work: Callable[[], dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """The arrays that `work` gives in the leading process, or its refusal, in every process. All must call it."""
    if jax.process_count() == 1:
        return work()
    from jax.experimental.multihost_utils import broadcast_one_to_all

    try:
        data = to_npz(work()) if leads() else b""
    except Error as error:
        data = b"!" + str(error).encode()
    size = int(broadcast_one_to_all(np.int32(len(data))))
    data = np.asarray(broadcast_one_to_all(np.frombuffer(data.ljust(size), np.uint8)), np.uint8).tobytes()
    if data.startswith(b"!"):
        raise Error(data[1:].decode())
    return dict(np.load(io.BytesIO(data)))
