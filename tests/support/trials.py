"""Which cases reach which rows of the targets' tables, and the wrong rules that they must expose."""

import dataclasses
import functools
import json
import os
import zlib
from pathlib import Path

import jax
import numpy as np
from cases import CASES, Trial

import jqsim as jq
from jqsim import targets
from jqsim.engine.checks import check
from jqsim.engine.execution import Request, execute
from jqsim.engine.hazards import examine
from jqsim.engine.model import contents, numbers, reset_state
from jqsim.engine.program import bind
from jqsim.formats.tflite import reader as tflite_reader
from jqsim.ir.op import OPERATORS
from jqsim.kernels.base import lanes_of
from jqsim.kernels.elementary import Float32Table
from jqsim.kernels.floats import InOrder
from jqsim.kernels.plain import Plain
from jqsim.ops.signal import Signal
from jqsim.targets.rows import COMPARISONS

RECORDED = Path(__file__).parents[1] / "saved/recorded.json"
OLDER = {"tflm@2026-10-09": "tflite-micro 0.dev20261009205824", "litert-ref@2.3": "ai-edge-litert 2.3.0"}
# The targets whose runtimes take a file as it is, and so can answer for every wrong rule.
RUNTIMES = tuple(map(jq.target, ("tflm", "tflm@2026-10-09", "litert-ref", "litert-ref@2.3", "litert-xnnpack")))
# The recorded build of TFLite Micro with CMSIS-NN is from before the newer derivations.
BUILT = {name: jq.Target(name, jq.target(f"{name}@2026-10-09")._rows) for name in ("cmsis-nn", "cmsis-nn-single")}
# Between them, these seeds give every kind of scale and every special case that the cases have.
FIRST_SEEDS = (0, 1, 3, 4, 7, 8)
TRIALS = int(os.environ.get("JQSIM_TRIALS", len(FIRST_SEEDS)))
EXHAUSTIVE = bool(os.environ.get("JQSIM_EXHAUSTIVE"))  # If so, no pair of a case and a target is left out.


@functools.cache
def recorded():
    return json.loads(RECORDED.read_text())


def uses(kind, among=RUNTIMES):
    """Each case of an operator with each of the types that any of these targets has."""
    types = dict.fromkeys(row.types for target in among for row in target._rows if row.kind == kind)
    for name in (name for name, (of, _) in CASES.items() if of == kind):
        yield from ((name, t) for t in (["int8"] if name.endswith("general") else types) if _fits(name, t))


def _fits(name, types):
    """A case whose name says so is for floats alone, or for codes alone. The operator's other cases are then not."""
    kind, is_codes = CASES[name][0], types.startswith(("int8", "uint8", "int16"))
    if name.endswith(("undeclared", "int32 bias", "int64 bias")):
        return "int16" in types
    if name.endswith(("float", "island")):
        return types == "float32"
    if name.endswith("of codes"):
        return is_codes
    return f"{kind} of codes" not in CASES if is_codes else types != "float32" or f"{kind} float" not in CASES


KINDS = sorted({kind for kind, _ in CASES.values()})
SIGNAL = sorted(op.kind for op in OPERATORS.values() if issubclass(op, Signal))
# `test_fine_tuning.py` leaves these out of its model of every operator.
UNTRAINABLE = ("lstm", "svdf", "circular_buffer", "read_variable", "if", "while", *SIGNAL)


@functools.lru_cache(maxsize=1024)
def built(name, types, seed, fill=None):
    """A trial, its file's bytes, and the model in those."""
    trial = Trial(name, types, seed, fill)
    data = trial.bytes()
    return trial, data, jax.device_get(tflite_reader.read(data, jq.target()))


def row_of(target, name, types):
    graph, kind = contents(built(name, types, 0)[2]).graph, CASES[name][0]
    return bind(graph, target).rows[next(node.output for node in graph.all_nodes if node.op.kind == kind)]


def _once_for_equal_rows(function):
    """Many targets bind a file to the same rows, and nothing else of a target can change what jqsim computes."""

    @functools.lru_cache(maxsize=2048)
    def cached(rows, use):
        return function(jq.Target("any", rows), *use)

    @functools.wraps(function)
    def by_target(target, *use):
        chosen = set(bind(contents(built(*use)[2]).graph, target).rows.values())
        kinds = {row[:2] for row in chosen if row}
        in_order = (row for key in sorted(kinds) for row in target._index[key] if row in chosen)
        return cached(tuple(in_order), use)

    return by_target


@_once_for_equal_rows
def compute(target, *use):
    """jqsim's outputs as [rows, *shape], a stateful model's as one sequence. None if it refuses the scales."""
    trial, _, model = built(*use)
    model = dataclasses.replace(model, target=target)
    own = contents(model)
    try:
        check(own.program, own.quants, own.constants)
    except jq.Error:
        return None
    feeds, state = dict(zip(own.graph.inputs, trial.rows, strict=True)), reset_state(model) or None
    return execute(Request(own.graph, own.graph.outputs), numbers(model), feeds, state)[0]


@_once_for_equal_rows
def findings(target, *use):
    own = contents(built(*use)[2])
    return {finding.code: finding.message for finding in examine(bind(own.graph, target), own.quants, own.constants)[1]}


def telling_uses(kind, target):
    """The uses of an operator, less those that only repeat a variant in a type for which it shows nothing new.

    Every case runs in int8 and int16. In another type it runs if it is the operator's plain case, exposes a wrong rule,
    or is the first to reach a row.
    """
    exposing, reached = {(name, types) for name, types, _ in recorded()["witnesses"].values()}, set()
    for name, types in uses(kind, RUNTIMES if target in RUNTIMES else [target]):
        row, is_usual = row_of(target, name, types), types in ("int8", "int16", "int16*int8")
        if EXHAUSTIVE or is_usual or name == kind or (name, types) in exposing or row not in reached:
            reached.add(row)
            yield name, types


def arm_uses(kind, target):
    """A single-rounding target differs from its twin only in its rescale, so one case for each row is enough for it."""
    found = list(telling_uses(kind, target))
    if EXHAUSTIVE or "single" not in target.name:
        return found
    return list({row_of(target, *use): use for use in reversed(found)}.values())


_ALSO_IN_CMSIS_NN = ("softmax", "average_pool", "max_pool")


def on_cmsis_nn(kind):
    """For each build and each case that CMSIS-NN computes: the seeds, and how many calls count, or None for all."""
    for target in BUILT.values():
        for name, types in arm_uses(kind, target):
            row = row_of(target, name, types)
            if types == "float32" or not (
                row and row.kernel and (row.kernel.arithmetic.library or kind in _ALSO_IN_CMSIS_NN)
            ):
                continue
            pitfalls = {seed: findings(target, name, types, seed) for seed in range(10)}
            kept = [
                seed
                for seed, found in pitfalls.items()
                if "rejected" not in found and ("cmsis_nn" not in found or "reset state" in found["cmsis_nn"])
            ]
            if kept:
                yield target, name, types, kept, 1 if kind == "lstm" else None


def digest(results):
    """Adding a zero turns -0.0 into 0.0. No code can tell them apart."""
    arrays = (np.asarray(y) for outputs in results for y in outputs)
    return f"{zlib.crc32(b''.join((y + np.zeros_like(y)).tobytes() for y in arrays)):08x}"


def first_seeds(count):
    return [*FIRST_SEEDS, *(seed for seed in range(count) if seed not in FIRST_SEEDS)][:count]


def seeds(name, types, witnesses, count=TRIALS):
    """The first few, and each one that is known to expose a wrong rule. Operators that only move codes need two."""
    rows = (row_of(target, name, types) for target in RUNTIMES)
    moves = all(not row or not row.kernel or not swaps(row) for row in rows) and "pool" not in name
    moves |= name.endswith("float")  # Nor have floats any scales to vary.
    exposing = (seed for *use, seed in witnesses.values() if use == [name, types])
    return sorted({*first_seeds(2 if moves else count), *exposing})


def _changes(kernel):
    """By name, each field of a rule made wrong."""
    rule = kernel.arithmetic
    if kernel.name == "plain":
        return {"ties": {"ties": "half_away"}} if rule.ties == "half_even" else {}
    if isinstance(kernel, Plain):
        return {}
    if isinstance(kernel, Float32Table):
        return {"ties even": {"ties": "half_even"}}
    roundings = ["single", "double_up"] if rule.rounding == "double" else ["double"]
    changes = {f"rounding {rounding}": {"rounding": rounding} for rounding in roundings}
    for kind in ("float32", "float64"):
        if (rule.product, rule.quotient) != (kind, kind):
            changes[f"derived in {kind}"] = {"product": kind, "quotient": kind}
    if lanes_of(kernel):
        changes["lanes"] = {"lanes": 0}
    if rule.accumulator_bits:
        changes["accumulator_bits"] = {"accumulator_bits": None}
    if rule.ties == "half_even":
        changes["ties"] = {"ties": "half_away"}
    if kernel.otherwise:
        changes["never otherwise"] = {"otherwise": None}
    return changes


def swaps(row):
    """Wrong rules for a row, by name: each field changed, and each kernel that another target has there."""
    found = {name: row.kernel.but(**change) for name, change in _changes(row.kernel).items()}
    if isinstance(row.kernel, InOrder) and row.kind not in ("add_n", "floor_div", "floor_mod", "hard_swish", "sum"):
        found["kernel plain"] = Plain()  # XLA's own functions and order of summing.
    for target in RUNTIMES:
        other = targets.look_up(target, row.kind, row.types, row.traits)
        if other and other.kernel and other.kernel.name != row.kernel.name:
            found[f"kernel {other.kernel.name}"] = other.kernel
    return found


def has_no_effect(row, swap):
    """Whether a swap changes only what this row's operator does not read, or what cannot alter its result."""
    kind, kernel, field = row.kind, row.kernel.name, swap.split()[0]
    no_multiplier = (
        kind in ("quantize", "dequantize", "resize_bilinear", "logistic", "tanh", "elu", "sqrt", "concatenate")
        or kind in ("exp", "log", "gelu", "embedding_lookup")
        or kernel in ("float_table", "shift", "float64_boxes")
        or (kind, kernel) == ("rsqrt", "interpolated")
    )  # The multiplier of a fixed-point logistic or tanh is its scale shifted left, which no rule rounds.
    fixed_rounding = kernel in ("direct", "256ths", "float") or kind == "hard_swish"
    if field == "rounding":
        never_negative = swap.endswith("double_up") and kind in (
            "relu",
            "relu6",
            "rsqrt",
            "squared_difference",
            "abs",
            "relu_0_to_1",
        )
        shifts_left = kind.endswith("softmax") and kernel == "standard"
        return no_multiplier or fixed_rounding or never_negative or shifts_left
    if field == "derived":
        rounds_itself = kernel in ("direct", "256ths", "float")  # To float32, from its one quotient.
        product_only = (kind == "rsqrt" or kernel.endswith("knots")) and swap.endswith(row.kernel.arithmetic.product)
        one_scale = kind in (*COMPARISONS.split(), "log_softmax", "l2_normalization")  # It has no quotient to round.
        return no_multiplier or rounds_itself or product_only or one_scale
    if field == "ties":
        return kind == "batch_matmul"  # It has no activation.
    if kind in ("sin", "cos") and swap == "kernel plain":
        return True  # Some versions of XLA call the same C library.
    return kernel == "estimate" or swap == "kernel estimate"  # That is taken only where it is exact.


def swapped(target, row, rule):
    return jq.Target("wrong", tuple(row._replace(kernel=rule) if old == row else old for old in target._rows))


@functools.cache
def rows_reached(kind):
    """For each row with an arithmetic: the first target that goes by it, and the cases that reach it there."""
    found = {}
    for name, types in uses(kind):
        for target in RUNTIMES:
            row = row_of(target, name, types)
            if row and row.kernel:
                found.setdefault(row, {}).setdefault(target, []).append((name, types))
    return {row: next(iter(by_target.items())) for row, by_target in found.items()}


def label(target, row, swap):
    return " | ".join([target.name, row.kind, row.types, *row.traits, swap])


def exposes(target, row, rule, name, types, seed):
    right, wrong = (compute(t, name, types, seed) for t in (target, swapped(target, row, rule)))
    return right is not None and wrong is not None and digest([right]) != digest([wrong])
