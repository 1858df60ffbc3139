"""Models of one structure give equal data, so that they share compiled code. Different models never do."""

import copy
import dataclasses
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from float_models import captured, lowered, numpy_init, operators, rows

from jqsim.capture import capture
from jqsim.capture.source import as_source
from jqsim.ir import expressions
from jqsim.ir.op import OPERATORS
from jqsim.ir.verifier import verify
from jqsim.ops.curves import Curve

pytestmark = pytest.mark.oldest

X = rows((4,))


def with_slope(slope):
    """The identity, with a custom derivative. Each call makes a new function."""
    function = jax.custom_jvp(lambda w: w)
    function.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
    return function


def with_backward_slope(slope):
    function = jax.custom_vjp(lambda w: w)
    function.defvjp(lambda w: (w, None), lambda _, gradient: (slope * gradient,))
    return function


# Each takes a number, and makes a function of the weights that depends on that number.
ON_WEIGHTS = {
    "a number": lambda n: lambda w: w * n,
    "an array": lambda n: lambda w: w + np.float32([0, 0, 0, n]),
    "a parameter": lambda n: lambda w: w**n,
    "inside jit": lambda n: jax.jit(lambda w: nnx.relu(w) + np.float32([0, 0, 0, n])),
    "inside a loop": lambda n: lambda w: jax.lax.fori_loop(0, 2, lambda _, w: w * n, w),
    "a custom jvp": with_slope,
    "a custom vjp": with_backward_slope,
}


@pytest.mark.parametrize("name", ON_WEIGHTS)
def test_expressions_are_equal_only_if_they_compute_the_same(name):
    def weights(number, seed):
        function = ON_WEIGHTS[name](number)
        return tuple(lowered(lambda w, x: x @ function(w), X, variables=rows((4,), 4, seed)).weights.values())

    first = weights(2, seed=0)
    assert first == weights(2, seed=1) and hash(first) == hash(weights(2, seed=1))
    assert first != weights(3, seed=0)


def test_a_shared_argument_is_not_walked_once_for_each_path():
    def doubled():
        x = expressions.variable(("w",), (2,))
        for _ in range(80):
            x = expressions.apply(operator.add, x, x)
        return x

    assert {doubled()} == {copy.deepcopy(doubled())}


def test_a_literal_keeps_its_value_when_the_array_is_changed():
    array = np.ones(3, np.float32)
    before = expressions.literal(array)
    array[0] = 2
    assert before.scalar == 1 and before != expressions.literal(array)


def test_capture_compiles_nothing_and_the_comparison_once_for_each_structure(caplog):
    def net(seed, gain):
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(4, 7, kernel_init=numpy_init(seed), rngs=rngs), nnx.BatchNorm(7, rngs=rngs)
        model = nnx.Sequential(*layers, nnx.relu, lambda x: jnp.where(x > 0, x, 0).mean(1) * np.float32([gain]))
        model.eval()
        return model, np.asarray(model(X))

    def compilations(model, y):
        caplog.clear()
        with jax.log_compiles():
            lowered(model, X)
            capture(as_source(model, None), [jax.ShapeDtypeStruct((4,), np.float32)])[1]([X], [y])
        return sum(message.startswith("Finished XLA compilation") for message in caplog.messages)

    assert [compilations(*net(seed, gain)) for seed, gain in ((0, 2), (1, 2), (1, 3))] == [1, 0, 1]


def test_a_new_curve_is_recognised_with_no_edit_to_capture(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class HalfElu(Curve):
        def in_float64(self, x):
            return np.where(x > 0, x, 0.5 * np.expm1(x))

    HalfElu.kind = "half_elu"
    monkeypatch.setitem(OPERATORS, "HalfElu", HalfElu)
    assert operators(captured(lambda x: jax.nn.elu(x, 0.5), X).graph) == ["half_elu"]


def test_the_verifier_names_the_pass_and_lists_the_model():
    model = captured(lambda w, x: nnx.relu(x @ w), X, variables=rows((3,), 4))
    graph, wrong_shape = model.graph, dataclasses.replace(model.graph.tensors[-1], shape=(1, 5))
    for changes, fault in (
        ({"nodes": graph.nodes[::-1]}, "%4 reads a tensor before it is written"),
        ({"nodes": graph.nodes + graph.nodes[-1:]}, "%4 is written twice"),
        ({"tensors": (*graph.tensors[:-1], wrong_shape)}, r"%4 should have shape \(1, 3\)"),
    ):
        with pytest.raises(AssertionError, match=rf"(?s)^my_pass made .*{fault}.*= fully_connected\(%0, %2, %3\)"):
            verify(dataclasses.replace(model, graph=dataclasses.replace(graph, **changes)), "my_pass")
