"""The code for a GPU: what it is lowered to, and what it computes when a CPU is made to run it."""

import dataclasses
import importlib
import itertools
import re

import files
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import trials

import jqsim as jq
from jqsim import targets
from jqsim.analysis import selftest
from jqsim.engine import execution
from jqsim.engine.model import numbers
from jqsim.kernels import integer_products
from jqsim.numerics import ieee
from jqsim.numerics.backends import gpu_paths
from jqsim.quantization import module

# What IEEE 754 defines to the last bit, and a GPU does so: no division, no function, no sum in a free order.
EXACT = re.compile(
    "abs|square|add|subtract|multiply|negate|m..imum|clamp|compare|select|.*convert|floor|ceil|sign|round_.*|is_finite|"
    "constant|optimization_barrier|while|case|reshape|broadcast_in_dim|transpose|reverse|.*slice|concatenate|gather|pad"
)
MOVES = {"reshape", "broadcast_in_dim", "transpose", "reverse", "slice", "negate", "select"}


def hazards(function, *arguments):
    """The float operations behind the results of the CUDA lowering that may depend on the GPU or on fusion."""
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).compiler_ir()
    bodies = {f.name.value: f.entry_block for f in lowered.body.operations if f.operation.name == "func.func"}

    def follow(block, given, outer):
        """Each value's hazards. A float product has the mark "product" for as long as it is only moved."""
        marks = outer | dict(zip(block.arguments, given, strict=False))
        for op in block.operations:
            name, inputs = op.operation.name.partition(".")[2], [marks[value] for value in op.operands]
            if name == "return":
                return inputs
            if name == "call":
                marks |= zip(op.results, follow(bodies[op.attributes["callee"].value], inputs, {}), strict=True)
                continue
            found = set().union(*inputs)
            for region in op.regions:
                found = found.union(*follow(region.blocks[0], itertools.repeat(found), marks))
            floats = any(re.search(r"[x<]b?f\d+>", str(value.type)) for value in (*op.operands, *op.results))
            extreme = name.startswith("reduce") and re.search(r"stablehlo.m..imum", str(op))  # The same in any order.
            extreme = extreme or (name == "scatter" and "stablehlo.add" not in str(op))  # It only moves.
            if name == "convolution" or (floats and not extreme and not EXACT.fullmatch(name)):
                found.add(name)
            if floats and "product" in found and name in ("add", "subtract"):
                found.add("multiply-add")
            product = floats and (name in ("multiply", "square") or ("product" in found and name in MOVES))
            product = product and "f64>" not in str(op.result.type)  # Only `multiply_add` has one, and that is exact.
            marks |= dict.fromkeys(op.results, found | {"product"} if product else found - {"product"})

    return set().union(*follow(bodies["main"], itertools.repeat(set()), {})) - {"product"}


@pytest.mark.parametrize(
    ("function", "hazard"),
    [
        (lambda x: 1 / x, "divide"),
        (lambda x: jnp.clip((x * x).T + 1, 0, 1), "multiply-add"),
        (lambda x: jax.jit(lambda y: y - 1)(x * x), "multiply-add"),
        (lambda x: jax.lax.fori_loop(0, 9, lambda _, y: jnp.exp(y), x), "exponential"),
        (lambda x: x @ x, "dot_general"),
        (lambda x: x.sum(), "reduce"),
        (lambda x: jnp.convolve(*x.astype(jnp.int8)), "convolution"),
    ],
)
def test_the_check_finds_each_hazard(function, hazard):
    assert hazards(function, np.ones((2, 2), np.float32)) == {hazard}


@pytest.mark.parametrize("kind", trials.KINDS)
def test_every_operator_lowers_for_cuda_with_no_inexact_float(kind):
    """Under each rule of each target."""
    seen, everyone = set(), targets.TARGETS.values()
    for name, types in trials.uses(kind, everyone):
        trial, _, model = trials.built(name, types, 3)
        for row, target in {trials.row_of(target, name, types): target for target in everyone}.items():
            if not (row and row.kernel) or trials.findings(target, name, types, 3).keys() & {"rejected", "unsupported"}:
                continue
            if row.kernel.runs_on_host or (row.kernel.name == "estimate" and kind != "sqrt"):
                continue  # The host computes the one, and the other's last bits are shown not to matter.
            given, graph = numbers(dataclasses.replace(model, target=target)), model._graph
            key = (
                tuple(setup.kernel for (setup,) in given.setups.values()),
                "16" in types,
                types == "float32",
                "grouped" in name,
            )
            if key not in seen:
                seen.add(key)
                request, feeds = (
                    execution.Request(graph, graph.outputs),
                    dict(zip(graph.inputs, trial.rows, strict=True)),
                )
                found = hazards(lambda *a, request=request: execution._evaluate(request, *a), given, feeds)
                assert not found, (target.name, name, types)
    assert seen or kind in ("sin", "cos", "pow")


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_3d_convolution_lowers_for_cuda_with_no_inexact_float(dtype):
    model, rows = files.conv_3d(dtype, jq.target("tosa"))
    assert not hazards(lambda x: model(x), rows[:2, 0])


def test_primitives_lower_for_cuda_with_no_inexact_float():
    for check in (check for check in selftest.checks() if check.group == "primitives"):
        name, options, inputs = check.compute.args
        inputs = [jq.wide(x) if x.dtype == np.int64 else x for x in inputs]
        assert not hazards(lambda *a, f=selftest.PRIMITIVES[name], o=options: f(*a, **o), *inputs), check.name


def test_the_codes_of_a_training_pass_need_no_float_product():
    trial, _, model = trials.built("conv", "int8", 3)
    qat = jq.prepare(model)
    found = hazards(
        lambda qat, x: module.run(qat, [x], model._graph.outputs)[0].codes, qat, np.float32(trial.rows[0][:, 0])
    )
    assert not found & {"convolution", "dot_general"}


def test_forcing_takes_the_other_code():
    trial, _, model = trials.built("transposed_conv", "int8", 3)
    for forced in (False, True):
        with gpu_paths(forced):
            assert ("stablehlo.convolution" in jax.jit(model).lower(trial.rows[0][:, 0]).as_text()) != forced


def test_division_and_roots_from_bits_are_numpys():
    edges = np.float32([0, 1, 2, 3, 4, np.inf, np.nan, 2.0**-126, 2.0**127, 3.4028235e38, 1 - 2.0**-24, 1 + 2.0**-23])
    pairs = np.array([*itertools.product([*edges, *-edges], repeat=2)])
    a, b = np.r_[pairs, np.random.default_rng(0).integers(0, 2**32, (10**5, 2), np.uint32).view(np.float32)].T
    with np.errstate(all="ignore"), gpu_paths(True):
        for function, x, expected in [(ieee.divide, (a, b), a / b), (ieee.sqrt, (a,), np.sqrt(a))]:
            normal = ~np.any([(y != 0) & (abs(y) < 2.0**-126) for y in (*x, expected)], 0)
            found, expected = np.asarray(jax.jit(function)(*x))[normal], expected[normal]
            np.testing.assert_array_equal(found, expected)
            assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()


def test_no_dot_is_long_enough_to_saturate():
    x = np.full((2, 2**17 + 5), -128, np.int8)
    depths = re.findall(r"dot_general.*: \(tensor<2x(\d+)xi8>", jax.jit(integer_products.dot).lower(x, x.T).as_text())
    assert 0 < max(map(int, depths)) * 128 * 128 < 2**31
    assert (np.asarray(integer_products.dot(x, x.T)) == x.shape[1] * 128 * 128 - 2**32).all()


def test_the_self_test_covers_every_operator_and_target():
    """A target needs no check of its own if each of its kernels runs as one of a checked target's does."""
    checks = list(selftest.checks())
    checked = {check.group for check in checks} - {"primitives", "training"}
    kernels = {
        name: {(row.kind, row.kernel.for_running()) for row in targets.all_rows(target) if row.kernel}
        for name, target in targets.TARGETS.items()
    }
    assert set().union(*kernels.values()) == set().union(*(kernels[name] for name in checked))
    assert {"primitives", "training"} < {check.group for check in checks}
    assert {check.name.split()[0] for check in checks} >= {
        *(row.kind for target in targets.TARGETS.values() for row in targets.all_rows(target)),
        *selftest.PRIMITIVES,
    }


@pytest.mark.optimized
def test_the_self_test_passes_on_the_code_for_a_gpu(jqsim):
    status, out, _ = jqsim("selftest", "--gpu-paths")
    assert (status, bool(re.search(r"^(\d+) of \1 checks passed", out, re.MULTILINE))) == (0, True), out


def test_the_self_test_fails_on_the_wrong_rounding(jqsim, monkeypatch):
    checks = [check for check in selftest.checks() if check.group == "tflm@2026-10-23" and check.name == "conv int8"]
    wrong = jq.target("tflm").replace(rounding="single")
    monkeypatch.setattr(importlib.import_module("jqsim.cli.selftest"), "checks", lambda: checks)
    monkeypatch.setattr(selftest.targets, "target", lambda _: wrong)
    status, out, _ = jqsim("selftest")
    assert (status, "value(s) differ" in out) == (1, True)
