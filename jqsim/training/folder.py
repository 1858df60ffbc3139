"""A run's folder."""

import io
import itertools
import json
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from jqsim.errors import Error
from jqsim.formats import write_atomically

FORMAT_VERSION = 1  # Of the folder as a whole, and of each checkpoint.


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
    )

    def __init__(self, out: Path | None, config: Path) -> None:
        """Choose the folder, and make nothing yet. The default is the first free one of runs/NAME, runs/NAME-2..."""
        numbered = (Path("runs", f"{config.stem}-{i}") for i in itertools.count(2))
        self.path = out or next(p for p in itertools.chain([Path("runs", config.stem)], numbered) if not p.exists())
        files = [self.path / name for name in self.FILES]
        self.model, self.native, self.tosa, self.test, self.metrics, self.report, self.config, self.checkpoints = files
        if taken := [file.name for file in files if file.exists() and file != self.config]:
            raise Error(f"{self.path} already holds {', '.join(taken)}. Choose another --out, or move those away.")

    def create(self, config: str) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Error(f"Cannot make the folder {self.path}: {error.strerror}. Choose another --out.") from None
        write_atomically(self.config, config.encode())

    @property
    def models(self) -> list[Path]:
        """The files that hold the trained model. The last is the one for its target."""
        return [path for path in (self.model, self.native, self.tosa) if path.exists()]

    def write_test(self, **arrays: Any) -> None:
        data = io.BytesIO()
        np.savez_compressed(data, **arrays)
        write_atomically(self.test, data.getvalue())

    def write_metrics(self, metrics: dict[str, Any]) -> None:
        write_atomically(
            self.metrics, json.dumps({"format_version": FORMAT_VERSION, **metrics}, indent=2).encode() + b"\n"
        )

    def write_checkpoint(self, name: str, model: nnx.Module) -> None:
        """An Orbax checkpoint of every variable but the random streams, keyed by its path joined with "/"."""
        import orbax.checkpoint as ocp

        flat = nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.RngState)))
        arrays = {"/".join(map(str, path)): np.asarray(leaf) for path, v in flat for leaf in jax.tree.leaves(v)}
        tree = {"format_version": FORMAT_VERSION, "state": {key: a for key, a in arrays.items() if a.size}}
        try:
            ocp.PyTreeCheckpointer().save(os.path.abspath(self.checkpoints / name), tree)
        except (OSError, ValueError) as error:
            raise Error(f"Cannot write {self.checkpoints / name}: {error}. Choose an --out that has room.") from None
