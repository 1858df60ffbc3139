"""A run's folder. Where several processes train together, only the leader reads or writes it."""

import contextlib
import itertools
import json
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any, Literal

import filelock
import numpy as np
from flax import nnx

from jqsim.analysis.preprocessing import FRONT_END
from jqsim.errors import Error, cannot_read, cannot_write
from jqsim.formats import write_atomically
from jqsim.formats.arrays import write_npz
from jqsim.training.cluster import from_leader, is_leader
from jqsim.training.config.reading import SECTIONS, read_stored_config
from jqsim.training.config.schema import Config
from jqsim.training.messages import one_line_errors
from jqsim.training.models import orbax
from jqsim.training.models.float_file import is_float_file
from jqsim.training.run import checkpoints
from jqsim.training.run.checkpoints import PhaseSnapshot

FORMAT_VERSION = 1  # The version of the folder as a whole.
Mode = Literal["new", "resume", "overwrite"]
# These config keys hold paths, whose folders may change because a project can move. The resume files still know the
# data by a checksum, and the model by its variables.
_PATH_KEYS = {"source", "file", "weights", "directory", "train", "test", "validation"}
_LOCK = ".lock"


def default_path(name: str, mode: Mode) -> Path:
    """A new run takes the first free one of runs/NAME, runs/NAME-2 and so on. Other modes take the last used one."""
    latest = path = Path("runs", name)
    numbers = itertools.count(2)
    while os.path.exists(path):
        latest, path = path, Path("runs", f"{name}-{next(numbers)}")
    return path if mode == "new" else latest


def _is_path(key: str, value: Any) -> bool:
    return key.removesuffix("_labels") in _PATH_KEYS and isinstance(value, str)


def _files_read(config: Config) -> list[str]:
    keys = config.model.model_dump() | config.data.model_dump()
    return [value for key, value in keys.items() if _is_path(key, value)]


def _has_only_moved(key: str, old: Any, new: Any) -> bool:
    """Whether a config key names a file of the same name in another folder."""
    if not (_is_path(key, old) and _is_path(key, new)):
        return False
    return Path(old).name.encode() == Path(new).name.encode(errors="replace")  # As `Config.to_toml` stores it.


@one_line_errors()
def lock_folder(path: Path) -> filelock.BaseFileLock:
    """Make a folder, and lock it until the lock is released or the process ends."""
    lock = filelock.FileLock(path / _LOCK, blocking=False)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise _in_use(path) from None
    except OSError as error:
        raise cannot_write(path, error) from None
    return lock


def _in_use(path: Path) -> Error:
    return Error(f"Another process is training in {path}. Stop it, or choose another --out.")


def _is_locked(path: Path) -> bool:
    try:
        if (path / _LOCK).exists():
            with filelock.FileLock(path / _LOCK, blocking=False):
                pass
    except OSError as error:  # A folder that cannot be locked may still hold a finished run.
        return isinstance(error, filelock.Timeout)
    return False


class RunFolder:
    """The paths of a run's files, and the writing of them. Nothing is made on disk until it is claimed."""

    def __init__(self, path: Path, mode: Mode, how_to_restart: str = "start again with --overwrite") -> None:
        self.path, self.mode, self.how_to_restart = path, mode, how_to_restart
        self.tflite = path / "model.tflite"
        self.native = path / "model.jqsim"
        self.tosa = path / "model.tosa"
        self.front_end = path / FRONT_END
        self.test = path / "test.npz"
        self.metrics = path / "metrics.json"
        self.report = path / "report.html"
        self.config = path / "resolved.toml"
        self.checkpoints = path / "checkpoints"
        self.budget = self.checkpoints / "budget-resume.json"
        self.preprocessing = path / "preprocessing.json"
        self.started = False
        self._lock: filelock.BaseFileLock | None = None
        self._first_seen = self._stamps()

    @property
    def models(self) -> list[Path]:
        """The files that hold the trained model. The last is the one for its target."""
        return [path for path in (self.tflite, self.native, self.tosa) if os.path.exists(path)]

    def _results(self) -> list[Path]:
        """The files of a run that exist, apart from its config."""
        others = self.test, self.metrics, self.report, self.checkpoints, self.preprocessing, self.front_end
        return self.models + [path for path in others if os.path.exists(path)]

    def _stamps(self) -> dict[Path, tuple[int, int]]:
        """What tells the run's files from any that replace them."""
        stamps = {}
        for path in (self.config, *self._results()):
            with contextlib.suppress(OSError):
                status = path.stat()
                stamps[path] = status.st_ino, status.st_mtime_ns
        return stamps

    def fitted(self, config: Config) -> Config:
        """The config, with the version of lowering that a resumed run was started with."""

        def stored_version() -> dict[str, np.ndarray]:
            is_resumed = self.mode == "resume" and os.path.exists(self.config)
            stored = read_stored_config(self.config) if is_resumed else config
            return {"lowering": np.array(stored.quantization.lowering)}

        return config.with_lowering(int(from_leader(stored_version)["lowering"]))

    def needs_training(self, config: Config) -> bool:
        """False for a finished run of this config. Raises an error if the folder holds something else."""
        return bool(from_leader(lambda: {"answer": np.array(self._needs_training(config))})["answer"])

    @one_line_errors()
    def _needs_training(self, config: Config) -> bool:
        if _is_locked(self.path):
            raise _in_use(self.path)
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
            for source in _files_read(config):
                if any(Path(source).resolve().is_relative_to(path) for path in doomed):
                    raise Error(f"--overwrite would delete {source}, which this run reads. Choose another --out.")
            return True
        if changed := self.changed_keys(config):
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
        # A budget that cannot be met is refused only after float training, which need not be lost.
        later = self.budget, self.resume_file("refine"), self.resume_file("qat"), self.metrics
        if not any(path.exists() for path in later):
            keys |= {"flash", "ram"}
        # A run takes these values from a quantized file, and not from the config.
        if config.model.file and not is_float_file(config.model.file):
            keys.add("float_epochs")
            if "target" not in config.quantization.model_fields_set:
                keys.add("target")
        return keys

    def changed_keys(self, config: Config) -> list[str]:
        """Each key that differs from the stored config, as "section.key = its stored value"."""
        stored, ignored = read_stored_config(self.config), self._keys_that_may_change(config)
        changed = []
        for section in SECTIONS.keys() - {"distributed"}:
            current = getattr(config, section).model_dump()
            for key, old in getattr(stored, section).model_dump(exclude=ignored).items():
                if old != current[key] and not _has_only_moved(key, old, current[key]):
                    changed.append(f"{section}.{key} = {old!r}")
        return sorted(changed)

    @one_line_errors()
    def claim(self) -> None:
        """Make and lock the folder. It must still hold what it held when it was judged fit for this run."""
        if self._lock is None:
            self._lock = lock_folder(self.path)
            if self._stamps() != self._first_seen:
                raise Error(f"Another run wrote to {self.path} while this one was starting. Choose another --out.")

    def remove(self, paths: Iterable[Path]) -> None:
        for path in paths:
            try:
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)
            except OSError as error:
                raise cannot_write(path, error) from None

    def create(self, config: str) -> None:
        """Claim the folder, clear what an earlier run left, and write the config."""
        if is_leader():
            self.claim()
            self.remove([*self.path.glob(".*.partial"), *self.checkpoints.glob(".*.partial")])
            if self.mode == "overwrite":
                self.remove([self.metrics, *self._results()])  # The first goes first, as it marks a run as finished.
        self.started = True
        self.write(self.config, config.encode())

    def close(self) -> None:
        """Unlock the folder. The system also does that if the process dies."""
        if self._lock:
            self._lock.release()

    @one_line_errors()
    def _write_as_leader(self, path: Path, write: Callable[[], object]) -> None:
        if not is_leader():
            return
        try:
            path.parent.mkdir(exist_ok=True)
            write()
        except (OSError, Error) as error:
            refusal = cannot_write(path, error) if isinstance(error, OSError) else error
            raise Error(f"{refusal} Then go on with --resume.") from None

    def write(self, path: Path, data: bytes | Callable[[IO[bytes]], object]) -> None:
        self._write_as_leader(path, lambda: write_atomically(path, data))

    def write_json(self, path: Path, content: dict[str, Any]) -> None:
        self.write(path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2).encode() + b"\n")

    def write_checkpoint(self, phase: str, model: nnx.Module) -> None:
        """Save the model at the end of a phase, as an Orbax checkpoint for other programs."""
        path = self.checkpoints / phase
        metadata = {"format_version": checkpoints.FORMAT_VERSION, **checkpoints.scale_tensors(model)}
        self._write_as_leader(path, lambda: orbax.write_checkpoint(path, model, metadata))

    def write_budget(self, budget: dict[str, Any]) -> None:
        self.write_json(self.budget, {"budget": budget})

    @one_line_errors()
    def stored_budget(self) -> dict[str, Any] | None:
        """What `write_budget` stored before the run was stopped, if anything. Every process gets the leader's."""

        def read() -> dict[str, np.ndarray]:
            try:
                return {"bytes": np.frombuffer(self.budget.read_bytes(), np.uint8)} if self.budget.exists() else {}
            except OSError as error:
                raise cannot_read(self.budget, error) from None

        stored = from_leader(read)
        try:
            return json.loads(stored["bytes"].tobytes())["budget"] if stored else None
        except (ValueError, LookupError, TypeError):
            raise Error(f"{self.budget} is damaged. Delete it, and --resume will choose the rules again.") from None

    def resume_file(self, phase: str) -> Path:
        return self.checkpoints / f"{phase}-resume.npz"

    def write_snapshot(self, phase: str, snapshot: PhaseSnapshot) -> None:
        self.write(self.resume_file(phase), lambda file: write_npz(file, snapshot.to_arrays()))

    @one_line_errors()
    def resume(self, phase: str, start: PhaseSnapshot) -> PhaseSnapshot:
        """The snapshot in the phase's resume file, or `start` if there is none. Every process gets the leader's."""
        path = self.resume_file(phase)
        arrays = from_leader(lambda: checkpoints.read_snapshot(path) or start.to_arrays())
        return start.restored_from(arrays, path, f"Put it back as it was, or {self.how_to_restart}.")
