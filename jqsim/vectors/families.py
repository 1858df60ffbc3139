"""Cases for the families of `jqsim.tensors`, whose expected results come from plain arithmetic.

Integer results are exact. They are int32 if that holds the worst case, and otherwise int64. Float results are computed
in float64 and rounded once. `tolerance` bounds their error when they are computed in the operands' own type.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jqsim import tensors
from jqsim.errors import require
from jqsim.ops.windows import same_pads
from jqsim.targets import Target
from jqsim.vectors import specs
from jqsim.vectors.case import Case, Random, check_size
from jqsim.vectors.steering import windows

Arrays = dict[str, np.ndarray]
Expected = tuple[Arrays, float]  # These are the expected arrays and their tolerance.


def family(spec: specs.FamilySpec, target: Target, random: Random) -> Case:
    """Make the case. `target` is not used, because plain arithmetic is the same on every target."""
    generate, case = getattr(tensors, spec.op_type), Case()
    options = spec.model_dump(exclude={"name", "op_type", "suite_name"}, exclude_none=True)
    if isinstance(spec, specs.SlidingSpec):
        options |= {key: _per_axis(spec, key) for key in ("kernel", "stride", "dilation") if key in options}
    check_size(spec.shape)
    arguments = {key: value for key, value in options.items() if key in inspect.signature(generate).parameters}
    operands = generate(**arguments, seed=int(random.randint(2**31)))
    given = operands.inputs | operands.constants
    for x in given.values():
        check_size(x.shape)
    results, tolerance = _EXPECTED[spec.op_type](spec, given)
    case.defines = {key: value for key, value in options.items() if key != "shape"}
    for role, arrays in (("INPUT", operands.inputs), ("CONSTANT", operands.constants), ("OUTPUT", results)):
        for name, x in arrays.items():
            case.add(name, x, x.dtype.name)
            case.defines |= {f"{name}_role": role, f"{name}_rank": x.ndim, f"{name}_size": x.size}
            case.defines[f"{name}_dims"] = list(x.shape) or [1]
    if any(y.dtype.kind in "fc" for y in results.values()):
        case.defines["tolerance"] = tolerance
        case.note = f"its tolerance is {tolerance:.3g}"
    return case


def _per_axis(spec: specs.SlidingSpec, key: str) -> list[int]:
    values, count = getattr(spec, key), 3 if spec.op_type == "conv3d" else 2
    require(len(values) in (1, count), f"{key} must have 1 or {count} entries")
    return values * (count // len(values))


def _computed(
    function: Callable[..., np.ndarray], operands: list[np.ndarray], steps: int, bound: Callable[..., Any]
) -> Expected:
    """Compute the expected output of `function`, and its tolerance.

    `function` rounds at most `steps` times for one result. `bound`, applied to the operands' magnitudes, gives the
    largest magnitude that a result can have.
    """
    dtype = operands[0].dtype
    require(dtype.kind != "b", "bool has no arithmetic")
    if dtype.kind in "fc":
        exact = function(*(x.astype(np.result_type(x, np.float64)) for x in operands))
        size = float(np.max(bound(*(np.abs(x).astype(np.float64) for x in operands))))
        require(size < float(np.finfo(dtype).max), f"its result may not fit {dtype}")
        return {"output": np.asarray(exact, dtype)}, (steps + 1) * float(np.finfo(dtype).eps) * size
    limits = np.iinfo(dtype)
    worst = float(np.max(bound(*(np.full(x.shape, float(max(-limits.min, limits.max))) for x in operands))))
    require(worst < 2.0**63, "its result may not fit int64, so it needs a narrower dtype")
    exact = function(*(x.astype(np.int64) for x in operands))
    return {"output": np.asarray(exact, "int32" if worst < 2**31 else "int64")}, 0


def _combined(spec: specs.CombinedSpec, given: Arrays) -> Expected:
    def fold(name: str) -> Callable[..., np.ndarray]:
        return lambda *operands: functools.reduce(getattr(np, name), operands)

    operands, name = list(given.values()), {"sub": "subtract", "mul": "multiply"}.get(spec.operation, spec.operation)
    if name in ("maximum", "minimum"):
        require(operands[0].dtype.kind != "c", "complex numbers have no order")
        return {"output": np.asarray(fold(name)(*operands))}, 0
    return _computed(fold(name), operands, 2 * len(operands), fold("multiply" if name == "multiply" else "add"))


def _windows(spec: specs.SlidingSpec, x: np.ndarray, fill: Any = 0) -> np.ndarray:
    """Return the windows of `x` as [batch, *positions, taps, channels]."""
    kernel, stride = _per_axis(spec, "kernel"), _per_axis(spec, "stride")
    dilation = _per_axis(spec, "dilation") if isinstance(spec, specs.ConvolutionSpec) else [1, 1]
    extents = [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation, strict=True)]
    same = spec.padding == "SAME"
    axes = list(zip(x.shape[1:-1], extents, stride, strict=True))
    # The output has the size that TensorFlow gives it, and the kernel is flipped.
    if spec.op_type == "transpose_conv2d":
        pads = []
        for length, extent, step in axes:
            size = length * step if same else length * step + max(extent - step, 0)
            crop = same_pads(size, extent, step)[0] if same else 0
            pads.append((extent - 1 - crop, size - 1 + crop - (length - 1) * step))
        found = np.flip(windows(x, kernel, [1, 1], dilation, pads, stride), (3, 4))
    else:
        require(same or all(size >= extent for size, extent, _ in axes), "its kernel does not fit its shape")
        found = windows(x, kernel, stride, dilation, [same_pads(*axis) if same else (0, 0) for axis in axes], fill=fill)
    return found.reshape(*found.shape[: x.ndim - 1], -1, x.shape[-1])


def _convolution(spec: specs.ConvolutionSpec, given: Arrays) -> Expected:
    formulas = {"depthwise_conv2d": "...tc,tcm->...cm", "transpose_conv2d": "...tc,toc->...o"}
    formula = formulas.get(spec.op_type, "...tc,tco->...o")

    def convolve(x: np.ndarray, w: np.ndarray, bias: Any = 0) -> np.ndarray:
        patches = _windows(spec, x)
        check_size((*patches.shape[:-2], x.shape[-1] * spec.channel_multiplier))
        return np.einsum(formula, patches, w.reshape(-1, *w.shape[-2:])).reshape(*patches.shape[:-2], -1) + bias

    terms = given["weights"].size // (spec.shape[-1] * spec.channel_multiplier)
    return _computed(convolve, list(given.values()), terms + 1, convolve)


def _pooling(spec: specs.PoolingSpec, given: Arrays) -> Expected:
    x = given["input"]
    require(x.dtype.kind in "iuf", f"{x.dtype} cannot be pooled")
    if spec.operation == "max":
        return {"output": _windows(spec, x, x.min()).max(-2)}, 0
    counts = _windows(spec, np.ones((1, *x.shape[1:3], 1), np.int64)).sum(-2)

    def total(x: np.ndarray) -> np.ndarray:
        return _windows(spec, x).sum(-2)

    if x.dtype.kind == "f":
        return _computed(lambda x: total(x) / counts, [x], int(counts.max()), lambda x: total(x) / counts)
    sums = _computed(total, [x], 0, total)[0]["output"].astype(np.int64)
    return {"output": (np.sign(sums) * ((np.abs(sums) + counts // 2) // counts)).astype(x.dtype)}, 0


def _matmul(spec: specs.FamilySpec, given: Arrays) -> Expected:
    check_size((*given["lhs"].shape[:-1], given["rhs"].shape[-1]))
    product = functools.partial(np.einsum, "...mk,...kn->...mn")
    return _computed(product, list(given.values()), spec.shape[-1], product)


def _one_hot(spec: specs.FamilySpec, given: Arrays) -> Expected:
    check_size((*spec.shape, int(given["depth"])))
    hot = given["indices"][..., None] == np.arange(int(given["depth"]))
    return {"output": np.where(hot, given["on_value"], given["off_value"])}, 0


def _recurrent(spec: specs.RecurrentSpec, given: Arrays) -> Expected:
    """Compute the hidden state at each step, starting from zeros.

    The gates are in the order i, f, g, o for an LSTM, and r, z, n for a GRU.
    """
    dtype = given["input"].dtype
    require(dtype.kind == "f", "a recurrent family needs a float dtype; for integers, use the op_type lstm")
    x, forward, backward, bias = (array.astype(np.float64) for array in given.values())

    def logistic(x: np.ndarray) -> np.ndarray:
        return (1 + np.tanh(x / 2)) / 2

    def run(rounded: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        hidden = cell = np.zeros((len(x), len(backward)))
        outputs = []
        for row in x.swapaxes(0, 1):
            fed = rounded(row[:, :, None] * forward).sum(1) + bias
            kept = rounded(hidden[:, :, None] * backward).sum(1)
            gates = np.split(rounded(fed + kept), len(bias) // len(backward), -1)
            if spec.cell == "lstm":
                cell = rounded(logistic(gates[1]) * cell + logistic(gates[0]) * np.tanh(gates[2]))
                hidden = logistic(gates[3]) * np.tanh(cell)
            elif spec.cell == "gru":
                new = np.tanh(np.split(fed, 3, -1)[2] + logistic(gates[0]) * np.split(kept, 3, -1)[2])
                hidden = new + logistic(gates[1]) * (hidden - new)
            else:
                hidden = np.tanh(gates[0])
            outputs.append(hidden := rounded(hidden))
        return np.stack(outputs, 1)

    # Rounding errors feed back, so a bound in closed form would be too loose to use. The tolerance is 8 times the
    # largest error in 8 runs with simulated rounding noise.
    check_size((len(x), max(len(forward), len(backward)), len(bias)), "its products of one step")
    exact, noise, eps = run(lambda y: y), np.random.RandomState(0), float(np.finfo(dtype).eps)
    errors = [np.abs(run(lambda y: y * (1 + noise.uniform(-eps, eps, y.shape))) - exact).max() for _ in range(8)]
    return {"output": exact.astype(dtype)}, float(f"{8 * max(*errors, eps):.2g}")


def _rfft2d(spec: specs.FamilySpec, given: Arrays) -> Expected:
    x = given["input"]
    steps = math.log2(x[0].size) + 2
    tolerance = steps * float(np.finfo(x.dtype).eps) * float(np.abs(x.astype(np.float64)).sum((1, 2)).max())
    return {"output": np.fft.rfft2(x.astype(np.float64)).astype(np.complex64)}, tolerance


_EXPECTED: dict[str, Callable[[Any, Arrays], Expected]] = {
    **dict.fromkeys(("elementwise", "broadcast"), _combined),
    **dict.fromkeys(("conv2d", "depthwise_conv2d", "transpose_conv2d", "conv3d"), _convolution),
    "pooling": _pooling,
    "matmul": _matmul,
    "one_hot": _one_hot,
    "select": lambda _, given: ({"output": np.where(*given.values())}, 0),
    "recurrent": _recurrent,
    "rfft2d": _rfft2d,
    "complex_components": lambda _, given: ({"real": given["input"].real, "imag": given["input"].imag}, 0),
    "broadcast_to": lambda spec, given: ({"output": np.broadcast_to(given["input"], spec.shape)}, 0),
}
