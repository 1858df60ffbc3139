"""The usual way to train for integers: float layers, with their weights and activations rounded to their scales."""

import jax.numpy as jnp
from jax import Array, lax

from jqsim.engine.interpreter import evaluate_float
from jqsim.quantization.module import TrainableModel
from jqsim.quantization.parameters import quantize_parameters, quants_by_tensor, with_gradients


def fake_quantized(qat: TrainableModel, x: Array) -> Array:
    """The model's output, with no multipliers and no accumulators. Its weights and scales are those of `qat(x)`."""
    plan, state = qat._plan, qat._state()
    graph, parameters = plan.graph, quantize_parameters(plan, state)
    quants, constants = with_gradients(plan, state, parameters, quants_by_tensor(plan, parameters))

    def rounded(index: int, y: Array) -> Array:
        """Rounding passes the gradient straight through, which gives the scale that of LSQ (arXiv 1902.08153)."""
        (scale, zero_point), dtype = quants[index], graph.tensors[index].int_type
        steps = y / scale
        nearest = lax.stop_gradient(jnp.round(steps))
        codes = nearest.clip(dtype.min - zero_point, dtype.max - zero_point)
        return scale * (codes + jnp.where(codes == nearest, steps - lax.stop_gradient(steps), 0))

    reals = {index: value.real for index, value in constants.items()}
    (logits,) = evaluate_float(graph, reals, [x[:, None]], graph.outputs, rounded)
    return logits[:, 0]
