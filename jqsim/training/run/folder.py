"""A run's folder. Of several processes, only the leading one touches it."""

import contextlib
import itertools
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
from flax import nnx

from jqsim.errors import Error
from jqsim.formats import write_atomically
from jqsim.formats.arrays import write_npz
from jqsim.training.cluster import from_leader, leads
from jqsim.training.config.reading import SECTIONS, read_config
from jqsim.training.config.schema import Config
from jqsim.training.run import checkpoints
from jqsim.training.run.checkpoints import Snapshot

FORMAT_VERSION = 1  # Of the folder as a whole.
Mode = Literal["new", "resume", "overwrite"]
# A project may move. Its checkpoints know the data by a checksum, and the model by its variables.
_PATHS = {"source", "file", "weights", "directory", "train", "test", "validation"}


class RunFolder:
    FILES = (
        "model.tflite",
        "model.jqsim",
        "model.tosa",
        "test.npz",
        "metrics.json",
        "report.html",
        "resolved.toml",
        "checkpoints",
        "preprocessing.json",
    )

    def __init__(self, out: Path | None, config: Path, mode: Mode = "new") -> None:
        """Choose the folder, and make nothing yet.

        A new run takes the first free one of runs/NAME, runs/NAME-2 and so on. Others take the one before it.
        """
        names = itertools.chain([config.stem], (f"{config.stem}-{i}" for i in itertools.count(2)))
        for before, path in itertools.pairwise(itertools.chain([None], (Path("runs", name) for name in names))):
            if path and not path.exists():
                self.path, self.mode = out or (mode != "new" and before) or path, mode
                break
        files = [self.path / name for name in self.FILES]
        self.model, self.native, self.tosa, self.test, self.metrics, self.report, self.config = files[:7]
        self.checkpoints, self.preprocessing = files[7:]
        self.started, self._held = False, contextlib.ExitStack()

    def admits(self, config: Config) -> bool:
        """Whether there is work to do, which a finished run has not. Refuses a folder of something else."""
        return bool(from_leader(lambda: {"work": np.array(self._admits(config))})["work"])

    def _admits(self, config: Config) -> bool:
        taken = [name for name in self.FILES if (self.path / name).exists() and name != self.config.name]
        if not taken:
            return True
        if self.mode == "new" or not self.config.exists():
            flag = "--overwrite" if self.metrics.exists() else "--resume"
            way_out = f"add {flag}" if self.config.exists() else "move those away"
            raise Error(f"{self.path} already holds {', '.join(taken)}. Choose another --out, or {way_out}.")
        if self.mode == "overwrite":
            for source in (config.model.file, config.model.weights, config.data.train, config.data.test):
                own = [(self.path / name).resolve() for name in taken]
                if isinstance(source, str) and any(map(Path(source).resolve().is_relative_to, own)):
                    raise Error(f"--overwrite would delete {source}, which this run reads. Choose another --out.")
            return True
        if changed := self._changes(config):
            raise Error(
                f"{self.path} was started with {'; '.join(changed)}. "
                "Resume it with those values, or choose another --out, or start again with --overwrite."
            )
        return not self.metrics.exists()

    def _changes(self, config: Config) -> list[str]:
        """The learning rate of an unfinished phase may change, as it must after a loss of NaN."""
        old, free = read_config(self.config), {"checkpoint_seconds"}
        for phase in ("float", "qat"):
            if not (self.metrics.exists() or checkpoints.is_complete(checkpoints.read_snapshot(self.snapshot(phase)))):
                free.add(f"{phase}_learning_rate")
        if config.model.file:  # These are the file's to decide.
            free |= {"float_epochs", *{"target"} - config.quantization.model_fields_set}
        changed = []
        for section in SECTIONS.keys() - {"distributed"}:
            before, now = (getattr(c, section).model_dump(exclude=free) for c in (old, config))
            for key, value in before.items():
                moved = key.removesuffix("_labels") in _PATHS and isinstance(value, str) and isinstance(now[key], str)
                if value != now[key] and not (moved and Path(value).name == Path(now[key]).name):
                    changed.append(f"{section}.{key} = {value!r}")
        return sorted(changed)

    def create(self, config: str) -> None:
        self.started = True
        if not leads():
            return
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock()
            stale = [*self.path.glob(".*.partial"), *self.checkpoints.glob(".*.partial")]
            old = [self.metrics, *(self.path / name for name in self.FILES if name != self.config.name)]
            for path in stale + old * (self.mode == "overwrite"):
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        except OSError as error:
            raise Error(f"Cannot make the folder {self.path}: {error.strerror}. Choose another --out.") from None
        self.write(self.config, config.encode())

    def _lock(self) -> None:
        """Where the system has locks on folders. One ends with its process."""
        try:
            import fcntl

            self._held.callback(os.close, descriptor := os.open(self.path, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error(f"Another process is training in {self.path}. Stop it, or choose another --out.") from None
        except (ImportError, OSError):
            pass

    def close(self) -> None:
        self._held.close()

    @property
    def models(self) -> list[Path]:
        """The files that hold the trained model. The last is the one for its target."""
        return [path for path in (self.model, self.native, self.tosa) if path.exists()]

    def _attempt(self, path: Path, write: Callable[[], object]) -> None:
        try:
            if leads():
                path.parent.mkdir(exist_ok=True)
                write()
        except (OSError, ValueError) as error:
            cause = getattr(error.__context__ or error, "strerror", None) or f"{error!s:.200}"
            raise Error(f"Cannot write {path}: {cause}. Make room, then run the same command with --resume.") from None

    def write(self, path: Path, data: bytes | Callable[[IO[bytes]], object]) -> None:
        self._attempt(path, lambda: write_atomically(path, data))

    def write_json(self, path: Path, content: dict[str, Any]) -> None:
        self.write(path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2).encode() + b"\n")

    def write_checkpoint(self, phase: str, model: nnx.Module) -> None:
        self._attempt(self.checkpoints / phase, lambda: checkpoints.write_model(self.checkpoints / phase, model))

    def snapshot(self, phase: str) -> Path:
        return self.checkpoints / f"{phase}-resume.npz"

    def write_snapshot(self, phase: str, snapshot: Snapshot) -> None:
        self.write(self.snapshot(phase), lambda file: write_npz(file, snapshot.to_arrays()))

    def resume(self, phase: str, start: Snapshot) -> Snapshot:
        """The phase's checkpoint, or else `start`, as the leading process has it."""
        path = self.snapshot(phase)
        return start.continued(from_leader(lambda: checkpoints.read_snapshot(path) or start.to_arrays()), path)
