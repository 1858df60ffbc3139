"""A run's folder. Where several processes train together, only the leader reads or writes it."""

import itertools
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, Literal

import filelock
import numpy as np
from flax import nnx

from jqsim.errors import Error
from jqsim.formats import write_atomically
from jqsim.formats.arrays import write_npz
from jqsim.training.cluster import from_leader, is_leader
from jqsim.training.config.reading import SECTIONS, read_config
from jqsim.training.config.schema import Config
from jqsim.training.models import orbax
from jqsim.training.run import checkpoints
from jqsim.training.run.checkpoints import PhaseSnapshot

FORMAT_VERSION = 1  # The version of the folder as a whole.
Mode = Literal["new", "resume", "overwrite"]
# These config keys hold paths, whose folders may change because a project can move. The resume files still know the
# data by a checksum, and the model by its variables.
_PATH_KEYS = {"source", "file", "weights", "directory", "train", "test", "validation"}


def default_path(name: str, mode: Mode) -> Path:
    """A new run takes the first free one of runs/NAME, runs/NAME-2 and so on. Other modes take the last used one."""
    latest = path = Path("runs", name)
    numbers = itertools.count(2)
    while path.exists():
        latest, path = path, Path("runs", f"{name}-{next(numbers)}")
    return path if mode == "new" else latest


def _has_only_moved(key: str, old: Any, new: Any) -> bool:
    """Whether a config key names a file of the same name in another folder."""
    is_path = key.removesuffix("_labels") in _PATH_KEYS and isinstance(old, str) and isinstance(new, str)
    return is_path and Path(old).name == Path(new).name


class RunFolder:
    """The paths of a run's files, and the writing of them. Nothing is made on disk until `create` is called."""

    def __init__(self, path: Path, mode: Mode) -> None:
        self.path, self.mode = path, mode
        self.tflite = path / "model.tflite"
        self.native = path / "model.jqsim"
        self.tosa = path / "model.tosa"
        self.test = path / "test.npz"
        self.metrics = path / "metrics.json"
        self.report = path / "report.html"
        self.config = path / "resolved.toml"
        self.checkpoints = path / "checkpoints"
        self.preprocessing = path / "preprocessing.json"
        self.started = False
        self._lock = filelock.FileLock(path / ".lock", blocking=False)

    @property
    def models(self) -> list[Path]:
        """The files that hold the trained model. The last is the one for its target."""
        return [path for path in (self.tflite, self.native, self.tosa) if path.exists()]

    def _results(self) -> list[Path]:
        """The files of a run that exist, apart from its config."""
        others = self.test, self.metrics, self.report, self.checkpoints, self.preprocessing
        return self.models + [path for path in others if path.exists()]

    def needs_training(self, config: Config) -> bool:
        """False for a finished run of this config. Raises an error if the folder holds something else."""
        return bool(from_leader(lambda: {"answer": np.array(self._needs_training(config))})["answer"])

    def _needs_training(self, config: Config) -> bool:
        results = self._results()
        if not results:
            return True
        if self.mode == "new" or not self.config.exists():
            flag = "--overwrite" if self.metrics.exists() else "--resume"
            way_out = f"add {flag}" if self.config.exists() else "move those away"
            names = ", ".join(path.name for path in results)
            raise Error(f"{self.path} already holds {names}. Choose another --out, or {way_out}.")
        if self.mode == "overwrite":
            doomed = [path.resolve() for path in results]
            for source in (config.model.file, config.model.weights, config.data.train, config.data.test):
                if isinstance(source, str) and any(Path(source).resolve().is_relative_to(path) for path in doomed):
                    raise Error(f"--overwrite would delete {source}, which this run reads. Choose another --out.")
            return True
        if changed := self._changed_keys(config):
            raise Error(
                f"{self.path} was started with {'; '.join(changed)}. "
                "Resume it with those values, or choose another --out, or start again with --overwrite."
            )
        return not self.metrics.exists()

    def _keys_that_may_change(self, config: Config) -> set[str]:
        keys = {"checkpoint_seconds"}
        for phase in ("float", "qat"):
            # After a loss of NaN, the user has to lower the learning rate of the unfinished phase.
            if not self.metrics.exists() and not checkpoints.is_complete(self.resume_file(phase)):
                keys.add(f"{phase}_learning_rate")
        if config.model.file:  # The run took these values from the model's file, and not from the config.
            keys.add("float_epochs")
            if "target" not in config.quantization.model_fields_set:
                keys.add("target")
        return keys

    def _changed_keys(self, config: Config) -> list[str]:
        """Each key that differs from the stored config, as "section.key = its stored value"."""
        stored, ignored = read_config(self.config), self._keys_that_may_change(config)
        changed = []
        for section in SECTIONS.keys() - {"distributed"}:
            current = getattr(config, section).model_dump()
            for key, old in getattr(stored, section).model_dump(exclude=ignored).items():
                if old != current[key] and not _has_only_moved(key, old, current[key]):
                    changed.append(f"{section}.{key} = {old!r}")
        return sorted(changed)

    def create(self, config: str) -> None:
        """Make and lock the folder, clear what an earlier run left, and write the config."""
        self.started = True
        if not is_leader():
            return
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
            stale = [*self.path.glob(".*.partial"), *self.checkpoints.glob(".*.partial")]
            if self.mode == "overwrite":
                self.metrics.unlink(missing_ok=True)  # This goes first, because it marks a run as finished.
                stale += self._results()
            for path in stale:
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)
        except filelock.Timeout:
            raise Error(f"Another process is training in {self.path}. Stop it, or choose another --out.") from None
        except OSError as error:
            raise Error(f"Cannot make the folder {self.path}: {error.strerror}. Choose another --out.") from None
        self.write(self.config, config.encode())

    def close(self) -> None:
        """Unlock the folder. The system also does that if the process dies."""
        self._lock.release()

    def _write_as_leader(self, path: Path, write: Callable[[], object]) -> None:
        if not is_leader():
            return
        try:
            path.parent.mkdir(exist_ok=True)
            write()
        except (OSError, ValueError) as error:
            cause = getattr(error.__context__ or error, "strerror", None) or f"{error!s:.200}"
            raise Error(f"Cannot write {path}: {cause}. Make room, then run the same command with --resume.") from None

    def write(self, path: Path, data: bytes | Callable[[IO[bytes]], object]) -> None:
        self._write_as_leader(path, lambda: write_atomically(path, data))

    def write_json(self, path: Path, content: dict[str, Any]) -> None:
        self.write(path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2).encode() + b"\n")

    def write_checkpoint(self, phase: str, model: nnx.Module) -> None:
        """Save the model at the end of a phase, as an Orbax checkpoint for other programs."""
        path = self.checkpoints / phase
        metadata = {"format_version": checkpoints.FORMAT_VERSION, **checkpoints.scale_tensors(model)}
        self._write_as_leader(path, lambda: orbax.write_checkpoint(path, model, metadata))

    def resume_file(self, phase: str) -> Path:
        return self.checkpoints / f"{phase}-resume.npz"

    def write_snapshot(self, phase: str, snapshot: PhaseSnapshot) -> None:
        self.write(self.resume_file(phase), lambda file: write_npz(file, snapshot.to_arrays()))

    def resume(self, phase: str, start: PhaseSnapshot) -> PhaseSnapshot:
        """The snapshot in the phase's resume file, or `start` if there is none. Every process gets the leader's."""
        path = self.resume_file(phase)
        arrays = from_leader(lambda: checkpoints.read_snapshot(path) or start.to_arrays())
        return start.restored_from(arrays, path)
