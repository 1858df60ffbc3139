"""The trainable model: an NNX module around the functions of `quantizer.py`."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

from jqsim.engine.clamping import Value
from jqsim.engine.execution import State
from jqsim.engine.model import IntegerModel, find_tensors, starting_state
from jqsim.engine.table import layer_table
from jqsim.errors import Error
from jqsim.ir.expressions import Path
from jqsim.numerics.arrays import is_traced
from jqsim.ops.loops import loops_of
from jqsim.quantization import noise, offsets, quantizer
from jqsim.quantization.keywords import Keywords, check_keywords
from jqsim.quantization.originals import Originals
from jqsim.quantization.plan import Plan
from jqsim.quantization.state import QuantizerState
from jqsim.quantization.variables import OWN_KEY, places, read
from jqsim.targets import Target

# The attributes that hold the scales, in the order of QuantizerState's fields. Checkpoints have these names.
_SCALES = ("activation_scales", "zero_points", "activation_log_factors", "weight_scales", "weight_log_factors")


class Fixed(nnx.Variable):
    """State that no optimiser should touch."""


class TrainableModel(nnx.Module):
    """A model that computes the target's integers and has gradients. Get one from `jq.prepare`.

    `weights` holds the source model's variables under their own paths, in real units. Calling the
    model changes no state, so training and evaluation mode are the same.
    """

    def __init__(
        self,
        plan: Plan,
        state: QuantizerState,
        trainable: Collection[Path],
        source_paths: Collection[Path] = (),
        keywords: Keywords = (),
        originals: Originals | None = None,
    ) -> None:
        variables = {path: nnx.Param(x) if path in trainable else Fixed(x) for path, x in state.variables.items()}
        factors = nnx.Param if plan.learn_scales else Fixed
        self._plan, self._source_paths, self._keywords = plan, frozenset(source_paths), keywords
        self._originals = originals or Originals({}, {})
        self._places = tuple(places(variables, trainable).items())
        self.weights = nnx.data(unflatten_dict(variables))
        self.activation_scales = Fixed(state.activation_bases)
        # Its rank is the version of lowering, so that a state for other layers is noticed even inside `jit`.
        self.zero_points = Fixed(state.zero_points.reshape(-1, *[1] * (plan.lowering - 1)))
        self.weight_scales = Fixed(state.weight_bases)
        self.activation_log_factors = factors(state.activation_log_factors)
        self.weight_log_factors = factors(state.weight_log_factors)

    @property
    def target(self) -> Target:
        return self._plan.target

    def __call__(self, *inputs: Any, **kwargs: Any) -> Any:
        """Floats in and out. The outputs are the device's integers, dequantized."""
        return self._outputs(self._state(), inputs, kwargs)

    def sequence(self, *inputs: Any, state: State | None = None) -> tuple[Any, State]:
        """For a loaded file with state: run the rows as successive calls, and return the outputs and the final state.

        Gradients flow back through all these calls. Pass the state in to continue.
        """
        plan = self._plan
        start = starting_state(state, tuple(plan.loaded.kept[index].codes for index, _ in plan.graph.states))
        values, end = quantizer.apply_in_turn(plan, self._state(), inputs, plan.graph.outputs, start)
        return plan.output_tree.unflatten([value.real for value in values]), end or ()

    def tensors(self, *inputs: Any, names: Iterable[str] | str | None = None) -> dict[str, Any]:
        """Return the named layers and inputs as the device's integers, dequantized, with gradients.

        A loss can so be put on inner layers, such as the heads of a detector. Without `names`, return all of them.
        """
        graph = self._plan.graph
        wanted, looped = find_tensors(graph, names), {i for loop in loops_of(graph).values() for i in loop.inner}
        if names is not None and looped.intersection(wanted):
            raise Error("A layer inside a loop has no one value for a row. Ask for the outputs of that loop.")
        wanted = tuple(index for index in wanted if index not in looped)
        values = quantizer.apply(self._plan, self._state(), inputs, wanted)
        return {graph.tensors[index].name: value.real for index, value in zip(wanted, values, strict=True)}

    @property
    def variables(self) -> dict[str, Any]:
        """All the model's arrays as a plain dict, whose "params" entry trains. Assign such a dict to change them."""
        return {"params": {}} | unflatten_dict({place: variable[...] for place, variable in self._by_place().items()})

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "variables":
            super().__setattr__(name, value)
            return
        given, own = self._read(value), self._by_place()
        self._state(given)  # Nothing changes unless all of it fits.
        for place, array in given.items():
            own[place].set_value(jnp.array(array, own[place].dtype))

    def apply(self, variables: Mapping[str, Any], *inputs: Any, mutable: Any = False, **kwargs: Any) -> Any:
        """Call the model with these variables in place of its own, as a Linen module's `apply` does.

        What `variables` leaves out, apart from parameters, is taken from the model. No variable ever changes, so the
        collections that `mutable` names come back as they were given.
        """
        outputs = self._outputs(self._state(self._read(variables)), inputs, kwargs)
        if mutable is False:
            return outputs
        names = variables if mutable is True else [mutable] if isinstance(mutable, str) else mutable
        return outputs, {name: variables[name] for name in names if name in variables}

    def noise(self, *inputs: Any) -> noise.Noise:
        """For each layer on these float inputs: its error against float, its clipping and its worst channel."""
        if is_traced((self._state(), inputs)):
            raise Error("qat.noise measures actual values. Call it outside jit.")
        return noise.measure(self._plan, self._state(), float_state(self), inputs)

    def freeze(self, *, streaming: bool = False) -> IntegerModel:
        """The integers and scales that this model computes with now.

        With `streaming`, the result takes one step of axis 1 in each call, and keeps what it needs of earlier steps as
        its state. That is for recurrent models and causal attention.
        """
        return quantizer.freeze(self._plan, self._state(), streaming)

    def __repr__(self) -> str:
        state = self._state()
        quants = {} if is_traced(state) else quantizer.snapshot(self._plan, state).quants
        return layer_table(f"TrainableModel for {self.target.name}", self._plan.graph, quants)

    __str__ = __repr__

    def _outputs(self, state: QuantizerState, inputs: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        check_keywords(kwargs, self._keywords)
        values = quantizer.apply(self._plan, state, inputs, self._plan.graph.outputs)
        return self._plan.output_tree.unflatten([value.real for value in values])

    def _by_place(self) -> dict[Path, nnx.Variable]:
        """Each variable by its place in `variables`: first the source model's, and then the scales."""
        weights = flatten_dict(self.weights)
        if offsets.KEY in self.weights and not any(path[0] == offsets.KEY for path, _ in self._places):
            raise Error("This state is from a refined model. Restore it into jq.refine(qat, rows), and not into qat.")
        found = {place: weights[path] for path, place in self._places}
        for name in _SCALES:
            variable = getattr(self, name)
            found[("params", OWN_KEY, name) if isinstance(variable, nnx.Param) else (OWN_KEY, name)] = variable
        return found

    def _read(self, variables: Any) -> dict[Path, Any]:
        ignored = {place for path in self._source_paths for place in (path, ("params", *path))}
        return read(variables, self._by_place(), ignored)

    def _state(self, given: Mapping[Path, Any] | None = None) -> QuantizerState:
        """The model's arrays, or those in `given` where it has them."""
        arrays = [(given or {}).get(place, variable[...]) for place, variable in self._by_place().items()]
        weights = dict(zip((path for path, _ in self._places), arrays, strict=False))
        return quantizer.restored(self._plan, QuantizerState(weights, *arrays[len(weights) :]))


def run(model: TrainableModel, inputs: Sequence[Any], wanted: tuple[int, ...]) -> list[Value]:
    """The tensors `wanted`, as the training forward pass computes them."""
    return quantizer.apply(model._plan, model._state(), inputs, wanted)


def float_state(model: TrainableModel) -> QuantizerState:
    """The state in which the plan's float graph is the model that was prepared, with whatever training has changed."""
    state = offsets.cleared(model._state())
    return state._replace(variables=model._originals.restored(state.variables))


def rebuilt(model: TrainableModel, plan: Plan, state: QuantizerState) -> TrainableModel:
    """A model like this one, with a copy of that state. Variables that are new in it do not train."""
    trainable = [path for path, variable in flatten_dict(model.weights).items() if isinstance(variable, nnx.Param)]
    state = jax.device_put(state, may_alias=False)
    return TrainableModel(plan, state, trainable, model._source_paths, model._keywords, model._originals)
