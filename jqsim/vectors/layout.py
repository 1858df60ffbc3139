"""Cases for pooling, padding, transposing, minimum and maximum."""

import math

import numpy as np

from jqsim.errors import require
from jqsim.numerics.scales import fix_on_host
from jqsim.ops import binary, movement, pooling
from jqsim.targets import Target
from jqsim.vectors import specs
from jqsim.vectors.bench import Bench, Operand, fusing
from jqsim.vectors.case import Bounds, Case, Random, bounds, codes
from jqsim.vectors.picking import Candidates, best_of
from jqsim.vectors.steering import windows

_SCALE = 1 / 255  # The inputs and the output of these operators share one scale, so any value will do.


def _levels(shape: tuple[int, ...], whole: Bounds, clamp: Bounds, random: Random) -> np.ndarray:
    """Draw noise around a level that differs by channel and by quadrant, since uniform codes would all pool alike."""
    coarse = (shape[0], 2, 2, shape[3])
    span = max(clamp[1] - clamp[0] + 1, 24)
    level = random.uniform(clamp[0] - span / 4, clamp[1] + span / 4, coarse)
    rows, columns = (np.arange(size) * 2 // size for size in shape[1:3])
    noise = random.uniform(-span, span, shape) / 2.0 ** random.randint(1, 5, shape[3])
    return np.rint(level[:, rows][:, :, columns] + noise).astype(np.int64).clip(*whole)


def pool(spec: specs.PoolSpec, target: Target, random: Random) -> Case:
    dtype, shape, case = spec.dtype, (spec.batch_size, spec.input_h, spec.input_w, spec.input_c), Case()
    whole, clamp = bounds(dtype), bounds(dtype, spec.activation_min, spec.activation_max, "activation")
    activation, zero, scale = fusing(clamp, dtype, 0, None)
    window, stride, average = (spec.filter_h, spec.filter_w), (spec.stride_h, spec.stride_w), spec.op_type == "avgpool"
    op = (pooling.AveragePool if average else pooling.MaxPool)(window, stride, spec.pad.lower(), activation=activation)
    quant = scale or _SCALE, zero or 0
    bench, pads = Bench(op, [Operand("input", shape, dtype, *quant)], dtype, quant, target), op.pads(shape)
    counts = windows(np.ones((1, *shape[1:3], 1), np.int64), window, stride, (1, 1), pads).sum((3, 4))

    def draw() -> tuple[Candidates, None]:
        x = _levels(shape, whole, clamp, random)
        zero_padded = windows(x, window, stride, (1, 1), pads)
        totals, wrong = zero_padded.sum((3, 4)), {}
        if average:
            own = np.sign(totals) * ((np.abs(totals) + counts // 2) // counts)
            wrong["truncation"] = np.sign(totals) * (np.abs(totals) // counts)
            wrong["ties_up"] = (2 * totals + counts) // (2 * counts)
            wrong["ties_even"] = np.rint(totals / counts).astype(np.int64)
        else:
            own = windows(x, window, stride, (1, 1), pads, fill=whole[0]).max((3, 4))
        if np.any(pads):
            full = np.sign(totals) * ((np.abs(totals) + math.prod(window) // 2) // math.prod(window))
            wrong["zero_padding"] = (
                np.where(counts < math.prod(window), full, own) if average else zero_padded.max((3, 4))
            )
        wrong = {name: y.clip(*clamp) for name, y in wrong.items()}
        if clamp[0] > whole[0]:
            wrong["no_low_clamp"] = own.clip(max=clamp[1])
        if clamp[1] < whole[1]:
            wrong["no_high_clamp"] = own.clip(min=clamp[0])
        return Candidates([x[None]], bench.run([x[None]])[0].clip(*clamp), {k: y[None] for k, y in wrong.items()}), None

    best, _ = best_of(64, draw, settle=64)
    case.compare(best.right, best.wrong)
    case.add("input", best.operands[0], dtype, "input_tensor", "input")
    case.add("output", best.right, dtype, "output", "output_ref")
    case.echo(spec, "batch_size input_w input_h input_c filter_w filter_h stride_w stride_h pad")
    case.defines |= {"input_n": spec.input_n or spec.batch_size, "activation_min": clamp[0], "activation_max": clamp[1]}
    case.defines |= dict(zip(("output_h", "output_w", "output_c"), bench.shape[1:], strict=True))
    case.defines |= {"padding_h": pads[0][0], "padding_w": pads[1][0]}
    return bench.finish(case, clamp)


def _moved(bench: Bench, spec: specs.KernelSpec, shape: tuple[int, ...], random: Random) -> tuple[Case, np.ndarray]:
    case, x = Case(), codes(random, shape, bounds(spec.dtype))
    y = bench.run([x[None]])[0][0]
    case.add("input", x, spec.dtype, "input_tensor", "input")
    case.add("output", y, spec.dtype, "output", "output_ref")
    return bench.finish(case), x


def pad(spec: specs.PadSpec, target: Target, random: Random) -> Case:
    shape, (low, high) = tuple(getattr(spec, f"input_{axis}") for axis in "nhwc"), bounds(spec.dtype)
    widths = tuple((getattr(spec, f"pre_pad_{axis}"), getattr(spec, f"post_pad_{axis}")) for axis in "nhwc")
    value = low if spec.pad_value is None else spec.pad_value
    require(low <= value <= high, f"pad_value must be from {low} to {high}")
    quant = _SCALE, value if spec.dtype == "int8" else 0
    operands = [Operand("input", shape, spec.dtype, *quant)]
    if value != quant[1]:
        operands.append(Operand("value", (1,), spec.dtype, *quant, np.array([value])))
    bench = Bench(movement.Pad(widths), operands, spec.dtype, quant, target)
    case, x = _moved(bench, spec, shape, random)
    case.compare(np.asarray(case.arrays["output"].values), {"zero_padding": np.pad(x, widths)})
    case.echo(spec, " ".join(f"{part}_{axis}" for part in ("input", "pre_pad", "post_pad") for axis in "nhwc"))
    case.defines |= {"pad_value": value, "output_size": math.prod(bench.shape)}
    return case


def transpose(spec: specs.TransposeSpec, target: Target, random: Random) -> Case:
    shape, spare = tuple(spec.in_dim), [0] * (4 - len(spec.in_dim))
    operand = Operand("input", shape, spec.dtype, _SCALE)
    bench = Bench(movement.Transpose(tuple(spec.perm)), [operand], spec.dtype, (_SCALE, 0), target)
    case, _ = _moved(bench, spec, shape, random)
    case.defines = {"in_dim": [*shape, *spare], "perm": spec.perm, "out_dim": [*bench.shape, *spare]}
    case.defines |= {"size": math.prod(shape), "perm_size": len(shape)}
    return case


def maximum_minimum(spec: specs.MaximumMinimumSpec, target: Target, random: Random) -> Case:
    dtype, axes, case = spec.dtype, ("batch", "height", "width", "channel"), Case()
    (low, high), clamp = bounds(dtype), bounds(dtype, spec.activation_min, spec.activation_max, "activation")
    shapes = [tuple(getattr(spec, f"{axis}_{number}") for axis in axes) for number in (1, 2)]
    quant = _SCALE, low if dtype == "int8" else 0
    op = binary.Maximum if spec.layer_type == "maximum" else binary.Minimum
    operands = [Operand(f"input{number}", shape, dtype, *quant) for number, shape in enumerate(shapes, 1)]
    bench = Bench(op(), operands, dtype, quant, target)
    # A tiny operand avoids the type's limits, because one broadcast value near a limit would decide every output.
    inputs = [codes(random, shape, (low, high) if math.prod(shape) > 3 else (low // 2, high // 2)) for shape in shapes]
    y = bench.run([x[None] for x in inputs])[0][0].clip(*clamp)
    as_unsigned = getattr(np, spec.layer_type)(*(x.astype(f"u{dtype}") for x in inputs)).astype(dtype)
    case.compare(y, {"unsigned": as_unsigned.clip(*clamp)})
    for number, x in enumerate(inputs, 1):
        case.add(f"input_tensor_{number}", x, dtype)
        case.echo(spec, " ".join(f"{axis}_{number}" for axis in axes))
        case.defines[f"input_{number}_offset"] = -quant[1]
    case.add("output", y, dtype, "output", "output_ref")
    case.echo(spec, "layer_type pad")
    # CMSIS-NN's headers have a multiplier here, although its kernels do not read it.
    multiplier, shift = fix_on_host(float(np.float32(_SCALE)))
    case.defines |= {"activation_min": clamp[0], "activation_max": clamp[1], "dst_size": y.size}
    case.defines |= {f"output_{axis}": size for axis, size in zip(axes, y.shape, strict=True)}
    case.defines |= {"output_offset": quant[1], "output_multiplier": multiplier, "output_shift": 31 - shift}
    return bench.finish(case, clamp)
