"""Frozen models beside the runtimes and float JAX, and `rescale` beside a bare cast."""

import functools
import statistics
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from networks import CASES
from runtimes import CORES, micro, xnnpack
from timing import ON_GPU, in_turn, markdown, seconds

import jqsim as jq

TINY = ("tiny_ad", "tiny_kws", "tiny_resnet8", "tiny_vww")
MODELS = dict.fromkeys(TINY, 1024) | {"mobilenet_v2_pytorch": 32}  # Each has its count of rows on a CPU.
MORE_ROWS = 64 if ON_GPU else 1


def random_codes(model: jq.IntegerModel, count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(-128, 128, (count, *model.inputs[0].shape[1:]), np.int8)


def against_runtimes(model: jq.IntegerModel, path: Path, x: np.ndarray, *others: functools.partial) -> list[float]:
    """The seconds for these rows on jqsim, TFLite Micro and XNNPACK, and those of the other contenders."""
    some, few = x[: max(len(x) // MORE_ROWS, CORES)], x[: max(len(x) // MORE_ROWS // 32, 1)]
    reference = micro(path)
    if not np.array_equal(model(x)[: len(few)], reference(few)):
        raise SystemExit(f"jqsim and TFLite Micro differ on {path}.")
    runners = (model, x), (reference, few), (xnnpack(path), some)
    ours, slow, fast, *rest = in_turn([*(functools.partial(*pair) for pair in runners), *others], 3 if ON_GPU else 9)
    return [ours, slow * len(x) / len(few), fast * len(x) / len(some), *rest]


def files(folder: Path) -> str:
    rows, ratios = [], []
    for name, count in MODELS.items():
        model = jq.load(path := folder / f"{name}.tflite")
        x = random_codes(model, count * MORE_ROWS)
        first = seconds(functools.partial(model, x))
        jitted = functools.partial(jax.jit(lambda x, model=model: model(x)), jax.device_put(x))
        ours, slow, fast, inside = against_runtimes(model, path, x, jitted)
        ratios.append([ours / fast, slow / ours, inside / ours])
        cells = f"{len(x):,}", f"{first:.1f} s", f"{len(x) / ours:,.0f}"
        rows.append([name, *cells, *map(_figure, ratios[-1])])
    for label, chosen in [("geometric mean", ratios), ("the same without tiny_ad", ratios[1:])]:
        means = (f"**{_figure(statistics.geometric_mean(column))}**" for column in zip(*chosen, strict=True))
        rows.append([label, "", "", "", *means])
    headings = ["model", "rows", "first call", "rows a second", "time over XNNPACK's", "speed over TFLite Micro's"]
    return markdown([*headings, "time inside `jit` over outside"], rows)


def _figure(ratio: float) -> str:
    return f"{ratio:,.0f}" if ratio >= 30 else f"{ratio:.2f}" if ratio >= 0.1 else f"{ratio:.3f}"


def sequences(_: Path) -> str:
    rows = []
    for name, counts in [("MiniLM", [1024] if ON_GPU else [8, 64]), ("GRU", [1024 * MORE_ROWS])]:
        case = CASES[name]
        net = case.network()
        model, (definition, state) = jq.prepare(net, case.rows(case.batch)).freeze(), nnx.split(net)
        in_float = jax.jit(lambda state, x, definition=definition: nnx.merge(definition, state)(x))
        for count in counts:
            x = case.rows(count)
            codes = x if x.dtype == np.int32 else np.asarray(model.inputs[0].quantize(x))
            first = seconds(functools.partial(model, codes))
            with tempfile.TemporaryDirectory() as folder:
                jq.save(model, path := Path(folder, "model.tflite"))
                ours, slow, fast, floats = against_runtimes(model, path, codes, functools.partial(in_float, state, x))
            cells = f"{count:,}", f"{first:.1f} s", f"{count / ours:,.0f}"
            rows.append([name, *cells, *map(_figure, (ours / floats, ours / fast, slow / ours))])
    headings = ["network", "rows", "first call", "rows a second", "time over float JAX's", "time over XNNPACK's"]
    return markdown([*headings, "speed over TFLite Micro's"], rows)


def rescale(_: Path) -> str:
    random = np.random.default_rng(0)
    acc = jax.device_put(random.integers(-(2**16), 2**16, (125_000, 64), np.int32))
    scale = jq.quantize_scale(random.uniform(1e-3, 4e-3, 64))
    cast, jitted = jax.jit(lambda acc: jnp.clip(acc, -128, 127).astype(jnp.int8)), jax.jit(jq.rescale)
    bare, *ours = in_turn([lambda: cast(acc), lambda: jq.rescale(acc, scale), lambda: jitted(acc, scale)], 100)
    cells = [f"{1000 * bare:.2f} ms", *(f"{time / bare:.2f} times that" for time in ours)]
    return markdown(
        ["accumulators", "bare saturating cast", "`jq.rescale`", "under `jit`"], [["8,000,000 in 64 channels", *cells]]
    )
