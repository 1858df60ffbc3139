"""Cases for add, mul and softmax, whose elements or rows can be picked one by one."""

from typing import Any

import numpy as np

from jqsim.errors import require
from jqsim.kernels.base import Kernel
from jqsim.kernels.binary import StandardAdd
from jqsim.kernels.sigmoids import radius
from jqsim.kernels.softmax import FloatTableSoftmax, InterpolatedSoftmax
from jqsim.ops import binary
from jqsim.ops import softmax as softmax_op
from jqsim.targets import Target
from jqsim.vectors import specs
from jqsim.vectors.bench import Bench, Operand, fusing
from jqsim.vectors.case import Case, Random, bounds, check_size, codes, stored, zero_point
from jqsim.vectors.picking import Candidates, best_of, pick
from jqsim.vectors.rules import OutputStage

_POOL = 2**16


def _scales(spec: specs.ElementwiseSpec, output: float | None, span: int, random: Random) -> tuple[float, float, float]:
    """Choose the scales that the plan leaves open.

    For an addition, the output's scale is a simple fraction of the finer input's scale, which makes ties likely.
    """
    a, b = spec.input1_scale, spec.input2_scale
    if spec.op_type == "add":
        odd = 2 * random.randint(2, 6) + 1
        fraction = (odd + 1) / odd * 2 ** max(int(np.log2(bounds(spec.dtype)[1] * 2 / span)), 0)
        a = a or (output / fraction if output else b / random.uniform(1, 1.4) if b else random.uniform(0.01, 0.1))
        b = b or a * random.uniform(1, 1.4)
        return a, b, output or min(a, b) * fraction
    ratio = span / bounds(spec.dtype)[1] ** 2 * random.uniform(0.7, 1.4)
    a = a or (ratio * output / b if b and output else random.uniform(0.01, 0.1))
    b = b or (ratio * output / a if output else random.uniform(0.01, 0.1))
    return a, b, output or a * b / ratio


def arithmetic(spec: specs.ElementwiseSpec, target: Target, random: Random) -> Case:
    dtype, size, case = spec.dtype, spec.dst_size, Case()
    clamp = bounds(dtype, spec.out_activation_min, spec.out_activation_max, "out_activation")
    activation, y_zero, y_scale = fusing(clamp, dtype, spec.output_zp, spec.output_scale)
    y_zero, op = zero_point(random, dtype, y_zero, "output_zp"), {"add": binary.Add, "mul": binary.Mul}[spec.op_type]
    zeros = [zero_point(random, dtype, getattr(spec, key), key) for key in ("input1_zp", "input2_zp")]

    def bench(shape: tuple[int, ...], scales: Any, activation: str) -> Bench:
        operands = [*map(Operand, ("input1", "input2"), [shape] * 2, [dtype] * 2, scales, zeros)]
        return Bench(op(activation=activation), operands, dtype, (scales[2], y_zero), target)

    def draw() -> tuple[Candidates, Any]:
        scales, rows = _scales(spec, y_scale, max(clamp[1] - clamp[0], 16), random), -(-size // _POOL)
        trial, operands = bench((_POOL,), scales, "none"), [codes(random, (rows, _POOL), bounds(dtype)) for _ in zeros]
        trial.check()
        operands[1][:, : _POOL // 64] = zeros[1]
        y, totals = trial.run(operands, sums=True)
        wrong = OutputStage(trial.setup.multipliers[-1], y_zero, clamp).results(totals)[1]
        if op is binary.Add:  # An addition rescales its operands too, so the whole kernel is run under each wrong rule.
            wrong |= {name: trial.run(operands, rule)[0].clip(*clamp) for name, rule in trial.other_roundings().items()}
        wrong = {name: result.ravel() for name, result in wrong.items()}
        return Candidates([x.ravel() for x in operands], y.clip(*clamp).ravel(), wrong), scales

    pool, scales = best_of(64, draw, settle=8)
    pool, final = pick(pool, size, random), bench((1, size), scales, activation)
    case.compare(pool.right, pool.wrong)
    for number, (x, zero) in enumerate(zip(pool.operands, zeros, strict=True), 1):
        case.add(f"input{number}", x, dtype)
        case.defines[f"input{number}_offset"] = -zero
    case.add("output", pool.right, dtype, "output_ref", "output")
    for name, scale in zip(("output", "input2", "input1"), final.setup.multipliers[::-1], strict=False):
        case.defines[f"{name}_mult"], case.defines[f"{name}_shift"] = stored(scale)
    if isinstance(final.setup.kernel, StandardAdd):
        case.defines["left_shift"] = final.setup.kernel.left_shift(final.site)
    case.defines |= {"dst_size": size, "output_offset": y_zero}
    case.defines |= {"out_activation_min": clamp[0], "out_activation_max": clamp[1]}
    return final.finish(case, clamp)


def softmax(spec: specs.SoftmaxSpec, target: Target, random: Random) -> Case:
    dtype, y_type, case = spec.dtype, (spec.output_data_type or spec.input_data_type).removesuffix("_t"), Case()
    (low, high), shape = bounds(dtype), check_size((spec.num_rows, spec.row_size))
    # At this scale, the largest differences in an int8 row are beyond `diff_min`, and the multiplier of an int16
    # softmax is below one half.
    scale = np.float32(spec.input_scale or random.uniform(0.07, 0.12) / (1 if dtype == "int8" else 1600))
    quant = (2.0**-15, 0) if dtype == "int16" else (1 / (2 * bounds(y_type)[1] + 2), bounds(y_type)[0])

    def bench(rows: int) -> Bench:
        return Bench(softmax_op.Softmax(), [Operand("input", (rows, shape[1]), dtype, scale)], y_type, quant, target)

    trial = bench(max(_POOL // spec.row_size, spec.num_rows))
    trial.check()
    rules: dict[str, Kernel] = trial.other_roundings() if dtype == "int16" else {"float32": FloatTableSoftmax()}

    def draw() -> tuple[Candidates, None]:
        x = codes(random, trial.shape, (low, high)) >> random.randint(0, 4, (trial.shape[0], 1))
        wrong = {name: trial.run([x[None]], rule)[0][0] for name, rule in rules.items()}
        return Candidates([x], trial.run([x[None]])[0][0], wrong), None

    pool = pick(best_of(8, draw, settle=1)[0], spec.num_rows, random)
    (x,), final = pool.operands, bench(spec.num_rows)
    if spec.num_rows > 3:  # Replace the row that exposes the fewest wrong rules with one that saturates.
        spare = np.argmin(sum(hit.astype(int) for hit in pool.hits().values()))
        x[spare] = np.where(np.arange(spec.row_size) == random.randint(spec.row_size), high, low)
    padded = np.resize(x, trial.shape)[None]
    y = trial.run([padded])[0][0, : len(x)]
    case.compare(y, {name: trial.run([padded], rule)[0][0, : len(x)] for name, rule in rules.items()})
    case.add("input", x, dtype)
    case.add("output", y, y_type, "output_ref", "output")
    case.echo(spec, "num_rows row_size")
    if isinstance(final.setup.kernel, InterpolatedSoftmax):
        mult, shift = final.setup.kernel.table(final.site)
        case.defines |= {"input_mult": int(mult), "input_left_shift": 31 - int(shift)}
        for name, knots in zip(("exp_lut", "one_by_one_lut"), final.setup.kernel.knots, strict=True):
            case.add(name, knots, "int16", included=False)  # CMSIS-NN's tests define these themselves.
    else:
        (multiplier,) = final.setup.multipliers
        require(multiplier.shift >= 1, "input_scale must be below 16")
        case.defines["input_mult"], case.defines["input_left_shift"] = stored(multiplier)
        case.defines["diff_min"] = -int(radius(multiplier, 5))
    case.defines["dst_size"] = y.size
    return final.finish(case)
