"""Write test vectors for the cases of a plan or for the layers of a model, each in a folder of its own."""

import itertools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from jqsim.engine.execution import Feeds
from jqsim.engine.model import IntegerModel
from jqsim.errors import Error, cannot_write
from jqsim.formats import write_atomically
from jqsim.formats.arrays import to_npz
from jqsim.targets import Target
from jqsim.text import printable
from jqsim.vectors import elementwise, families, layout, lstm, products, specs, text
from jqsim.vectors.case import Case, stream
from jqsim.vectors.layers import layer_cases
from jqsim.vectors.plan import FORMAT_VERSION

REPORT = "report.json"
_DRAWS = 8
_MAKERS: dict[type, Callable[..., Case]] = {
    specs.TransposeConvSpec: products.convolution,
    specs.FullyConnectedSpec: products.fully_connected,
    specs.BatchMatmulSpec: products.batch_matmul,
    specs.ElementwiseSpec: elementwise.arithmetic,
    specs.SoftmaxSpec: elementwise.softmax,
    specs.PoolSpec: layout.pool,
    specs.PadSpec: layout.pad,
    specs.TransposeSpec: layout.transpose,
    specs.MaximumMinimumSpec: layout.maximum_minimum,
    specs.LstmSpec: lstm.lstm,
    specs.FamilySpec: families.family,
}


def make_case(spec: specs.Spec, target: Target, seed: int) -> Case:
    make = next(make for kind, make in _MAKERS.items() if isinstance(spec, kind))
    random = stream(seed, spec.name)
    try:
        # In a tiny case, one draw of inputs and scales may offer no rounding tie, so several draws are tried.
        cases = (make(spec, target, random) for _ in range(_DRAWS))
        first = next(cases)
        return next((case for case in itertools.chain([first], cases) if not case.misses_tie), first)
    except Error as error:
        raise Error(f"Case {spec.name!r} cannot be made: {str(error).rstrip('.')}. Change it in the plan.") from None


def write_plan(
    plan: Sequence[specs.Spec], out: Path, target: Target, seed: int, advance: Callable[[int], Any]
) -> dict[str, Any]:
    """Write every case and return the report. If any case is refused, nothing is written."""
    _check_folders(out, [spec.name for spec in plan])
    cases = []
    # Most of the time is spent in XLA's compiler, which runs in parallel.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
        try:
            for case in threads.map(lambda spec: make_case(spec, target, seed), plan):
                cases.append(case)
                advance(1)
        finally:
            threads.shutdown(cancel_futures=True)
    entries = []
    for spec, case in zip(plan, cases, strict=True):
        flat = isinstance(spec, specs.KernelSpec)
        _write(out / spec.name, _files(spec.name, case, flat) | {f"{spec.name}.tflite": case.tflite})
        facts = {"tflite": case.tflite is not None, "wrong_rules": case.wrong_rules, "note": case.note}
        entries.append({"name": spec.name, "op_type": spec.op_type, **facts})
    return _report(out, {"target": target.name, "seed": seed, "cases": entries})


def write_layers(model: IntegerModel, feeds: Feeds, out: Path) -> dict[str, Any]:
    """Write every layer and return the report."""
    layers, entries = list(layer_cases(model, feeds)), []
    _check_folders(out, [name for name, *_ in layers])
    for name, layer, case in layers:
        words = {f"{key}.hex": text.hex_words(array).encode() for key, array in case.arrays.items()}
        _write(out / name, _files(name, case, flat=False) | words)
        arrays = {key: {"dtype": a.dtype, "shape": list(np.asarray(a.values).shape)} for key, a in case.arrays.items()}
        entries.append(
            {"folder": name, "name": layer.site.result.name, "operator": layer.node.op.kind, "arrays": arrays}
        )
    return _report(out, {"target": model.target.name, "layers": entries})


def _files(name: str, case: Case, flat: bool) -> dict[str, Any]:
    arrays = {key: a.values.ravel() if flat else a.values for key, a in case.arrays.items() if a.values is not None}
    arrays |= {key.upper(): np.array(value) for key, value in case.defines.items()}
    return {file: code.encode() for file, code in text.headers(name, case).items()} | {f"{name}.npz": to_npz(arrays)}


def _check_folders(out: Path, names: Sequence[str]) -> None:
    """Check the output folders before the work starts, so that no work is lost."""
    if out.exists() and not out.is_dir():
        raise Error(f"{printable(out)} is not a folder. Choose another --out.")
    for folder in (out / name for name in names):
        if folder.is_symlink() or (folder.exists() and not folder.is_dir()):
            raise Error(f"{folder} is a link or a file, where a folder must go. Move it, or choose another --out.")


def _write(folder: Path, files: Mapping[str, bytes | None]) -> None:
    """Write or replace these files, and leave other files alone.

    A file whose data is None is out of date, and is removed.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, data in files.items():
            if data is None:
                (folder / name).unlink(missing_ok=True)
            else:
                write_atomically(folder / name, data)
    except OSError as error:
        raise cannot_write(folder, error) from None


def _report(out: Path, facts: dict[str, Any]) -> dict[str, Any]:
    report = {"format_version": FORMAT_VERSION, **facts}
    _write(out, {REPORT: json.dumps(report, indent=2).encode() + b"\n"})
    return report
