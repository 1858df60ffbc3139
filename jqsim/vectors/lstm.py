"""Cases for the unidirectional LSTM."""

import math

import numpy as np

from jqsim.ops.recurrent import Lstm
from jqsim.targets import Target
from jqsim.vectors import specs
from jqsim.vectors.bench import Bench, Operand
from jqsim.vectors.case import Case, Random, bounds, codes, stored, zero_point
from jqsim.vectors.picking import Candidates, best_of, pick

_GATES = ("input_gate", "forget_gate", "cell_gate", "output_gate")
_CELL_POWER = -13


def lstm(spec: specs.LstmSpec, target: Target, random: Random) -> Case:
    dtype, units, case, (low, high) = spec.dtype, spec.hidden_size, Case(), bounds(spec.dtype)
    bias_type = (spec.bias_data_type or ("int64_t" if dtype == "int16" else "int32_t")).removesuffix("_t")
    steps = (spec.time_steps, spec.batch_size) if spec.time_major else (spec.batch_size, spec.time_steps)
    x_scale, x_zero = random.uniform(1, 2) / high, zero_point(random, dtype, None, "")
    x = Operand("input", (*steps, spec.input_size), dtype, x_scale, x_zero)
    # The hidden state is below 1, and rarely near it, so at this scale only a few of its codes saturate.
    y_scale, y_zero = random.uniform(0.5, 0.8) / high, zero_point(random, dtype, None, "") // 4
    states = [
        Operand("hidden", (spec.batch_size, units), dtype, y_scale, y_zero, np.full((spec.batch_size, units), y_zero)),
        Operand("cell", (spec.batch_size, units), "int16", 2.0**_CELL_POWER, 0, np.zeros((spec.batch_size, units))),
    ]
    weights, biases = [], []
    for source, role in ((x, "input"), (states[0], "hidden")):
        for gate in _GATES:
            values = codes(random, (units, source.shape[-1]), bounds("int8", what="weights"))
            # This ratio gives a gate's sum, which is in Q3.12, a spread of about 1.5. The recurrent half of the sum
            # must not saturate by itself, because CMSIS-NN and TFLite Micro would then disagree.
            ratio = 1.5 * 4096 / (73 * high / 2 * math.sqrt(source.shape[-1]))
            safe = 32767 / (max(np.abs(values).sum(1).max(), 1) * (high + 1 + abs(y_zero)))
            ratio = min(ratio, 0.45, safe if role == "hidden" else ratio) * random.uniform(0.7, 0.99)
            weights.append(
                Operand(f"{gate}_{role}_weights", values.shape, "int8", ratio / 4096 / source.scale, 0, values)
            )
            if role == "input":
                bias = np.rint(random.normal(0, 2048 / ratio, units)).astype(np.int64)
                biases.append(Operand(f"{gate}_bias", (units,), bias_type, ratio / 4096, 0, bias))
    op = Lstm(_CELL_POWER, 32767 * 2.0**_CELL_POWER, spec.time_major)
    bench = Bench(op, [x, *weights, *biases, *states], dtype, (y_scale, y_zero), target, states=2)
    bench.finish(case)
    rules = {name: rule for name, rule in bench.other_roundings().items() if name != "double_up"}
    rows = 2 ** int(np.clip(np.log2(2**17 / max(math.prod(x.shape), math.prod(bench.shape))), 0, 10))

    def draw() -> tuple[Candidates, None]:
        inputs = [codes(random, (rows, *x.shape), (low, high))]
        right = bench.run(inputs)[0]
        return Candidates(inputs, right, {name: bench.run(inputs, rule)[0] for name, rule in rules.items()}), None

    best = pick(best_of(256, draw, settle=1)[0], 1, random)
    case.compare(best.right, best.wrong)
    case.add("input", best.operands[0], dtype, "input_tensor", "input")
    case.add("output", best.right, dtype, "output", "output_ref")
    for operand in (*weights, *biases):
        case.add(operand.name, operand.values, operand.dtype)
    case.echo(spec, "time_major batch_size time_steps input_size hidden_size")
    case.defines |= {"cell_scale_power": _CELL_POWER, "cell_clip": 32767}
    case.defines |= {"input_zero_point": -x.zero_point, "output_zero_point": y_zero}
    names = [
        *(operand.name.removesuffix("_weights") for operand in weights),
        "forget_to_cell",
        "input_to_cell",
        "output",
    ]
    for name, scale in zip(names, bench.setup.multipliers, strict=True):
        case.defines[f"{name}_multiplier"], case.defines[f"{name}_shift"] = stored(scale)
    return case
