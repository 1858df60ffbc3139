"""The frozen model."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jqsim.engine.execution import Feeds, Numbers, Request, State, execute
from jqsim.engine.hazards import examine
from jqsim.engine.planes import BitPlanes, bit_planes
from jqsim.engine.ports import Port, as_codes, as_rows
from jqsim.engine.program import Program, bind, quantizes_by_reciprocal
from jqsim.engine.ranges import count_outside
from jqsim.engine.setup import for_running, set_up
from jqsim.engine.shortcuts import with_shortcuts
from jqsim.engine.table import layer_table
from jqsim.errors import Error, suggestion
from jqsim.ir.graph import Graph, walk
from jqsim.ir.tensor import Quant
from jqsim.numerics.arrays import AnyArray, is_traced
from jqsim.targets import Target


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["_quants", "_constants"],
    meta_fields=["_graph", "target", "_source"],
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class IntegerModel:
    """An immutable pytree of integers and scales, from `freeze` or `jq.load`. Call it on integer codes."""

    _graph: Graph
    target: Target
    _quants: dict[int, Quant]
    _constants: dict[int, Any]
    _source: bytes | None = None

    @property
    def inputs(self) -> tuple[Port, ...]:
        return tuple(map(self._port, self._graph.inputs))

    @property
    def outputs(self) -> tuple[Port, ...]:
        return tuple(map(self._port, self._graph.outputs))

    def _port(self, index: int) -> Port:
        tensor, quant = self._graph.tensors[index], self._quants[index]
        if not tensor.scaled:
            return Port(tensor.name, tensor.shape, tensor.dtype, None, None)
        scale, zero_point = quant if is_traced(quant) else (float(quant.scale), int(quant.zero_point))
        reciprocal = quantizes_by_reciprocal(self.target, tensor.dtype)
        return Port(tensor.name, tensor.shape, tensor.dtype, scale, zero_point, reciprocal, tensor.narrow)

    def __call__(self, *inputs: Any) -> Any:
        """Run the model and return its output codes, as a tuple if there are several outputs.

        The inputs may have any number of rows. Each row is a separate call that starts from a reset state.
        """
        return _one_or_tuple(run(self, inputs, self._graph.outputs))

    def sequence(self, *inputs: Any, state: State | None = None) -> tuple[Any, State]:
        """Run the rows as successive calls, and return the outputs and the final state.

        Pass that state in to continue.
        """
        (feeds, join), start = feed(self, inputs), starting_state(state, reset_state(self))
        outputs, end = execute(Request(self._graph, self._graph.outputs), numbers(self), feeds, start)
        return _one_or_tuple([_deliver(y, join) for y in outputs]), end or ()

    def tensors(self, *inputs: Any, names: Iterable[str] | str | None = None) -> dict[str, Any]:
        """Return the codes of the named layers and inputs, by name. Without `names`, return all of them."""
        wanted = find_tensors(self._graph, names)
        if names is None:
            warn_of_inner_layers(self._graph)
        return self._by_name(wanted, run(self, inputs, wanted))

    def accumulators(self, *inputs: Any, names: Iterable[str] | str | None = None) -> dict[str, Any]:
        """Return the accumulators of the named layers, bias included. Without `names`, return all that there are."""
        summed = find_accumulators(self._graph, names)
        if names is None:
            warn_of_inner_layers(self._graph)
        return self._by_name(summed, run(self, inputs, (), summed))

    def out_of_range(self, *inputs: Any) -> dict[str, int]:
        """Count, for each layer, the values that overflow its accumulator or its rescale on these inputs.

        Layers with no such value are left out. TOSA leaves those results undefined, and the other targets wrap them.
        """
        if is_traced((self, inputs)):
            raise Error("out_of_range counts actual values. Call it outside jit.")
        return out_of_range(self, feed(self, inputs)[0])

    def bit_planes(self, layer: str) -> BitPlanes:
        """Export a convolution or a fully connected layer as bit planes, which can be called in place of that layer."""
        (index,), graph = _find(self._graph, self._graph.layers, layer, "layer"), self._graph
        node = next(node for node in graph.nodes if index in node.outputs)
        constants = [self._constants.get(i) for i in node.inputs[1:]]
        return bit_planes(graph.site(node, self._quants, index), numbers(self).setups[node.output][0], constants)

    def _by_name(self, indices: Sequence[int], arrays: Sequence[Any]) -> dict[str, Any]:
        return {self._graph.tensors[i].name: array for i, array in zip(indices, arrays, strict=True)}

    def __repr__(self) -> str:
        return layer_table(f"IntegerModel for {self.target.name}", self._graph, self._quants)


class Contents(NamedTuple):
    """What an IntegerModel holds. `source` is the file that it was loaded from; saving changes only its numbers."""

    graph: Graph
    target: Target
    quants: dict[int, Quant]
    constants: dict[int, Any]
    source: bytes | None

    @property
    def program(self) -> Program:
        return bind(self.graph, self.target)


def contents(model: IntegerModel) -> Contents:
    """The rest of jqsim reads a model through this, so that the model's own attributes can stay private."""
    return Contents(model._graph, model.target, model._quants, model._constants, model._source)


def starting_state(given: State | None, reset: State) -> State:
    """The state that a caller passed to `sequence`, or else the state after a reset."""
    if given is not None and (not isinstance(given, tuple) or [*map(_form, given)] != [*map(_form, reset)]):
        raise Error("state must be what this model's `sequence` returned. Leave it out to start from a reset.")
    return reset if given is None else given


def _form(x: Any) -> tuple[Any, Any]:
    return getattr(x, "shape", None), getattr(x, "dtype", None)


def _one_or_tuple(outputs: Sequence[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _find(graph: Graph, among: Sequence[int], names: Iterable[str] | str | None, what: str) -> tuple[int, ...]:
    indices = {graph.tensors[i].name: i for i in among}
    chosen = list(indices) if names is None else [names] if isinstance(names, str) else list(names)
    for name in chosen:
        endings = [full for full in indices if str(name).startswith("...") and full.endswith(name[3:])]
        if len(endings) == 1:  # The commands' tables shorten long names in this way.
            indices.setdefault(name, indices[endings[0]])
        if name not in indices and name in inner_layers(graph):
            raise Error(
                f"Layer {name!r} is inside a loop or a branch, so it has no one value for a row. "
                "Ask for the outputs of that loop or branch."
            )
        if name not in indices:
            hint = suggestion(str(name), indices)
            raise Error(
                f"The model has no {what} named {name!r}.{hint} `jqsim inspect` and print(model) list the names."
            )
    return tuple(indices[name] for name in chosen)


def inner_layers(graph: Graph) -> list[str]:
    """The names of the layers inside loops and branches."""
    bodies = (body for node in graph.nodes for body in node.bodies)
    return [graph.tensors[index].name for body in bodies for node in walk(body.nodes) for index in node.results]


def warn_of_inner_layers(graph: Graph) -> None:
    """For a caller who asked for all the layers, and cannot have those inside loops and branches."""
    if count := len(inner_layers(graph)):
        warnings.warn(f"The {count} layer(s) inside the model's loops and branches are left out.", stacklevel=3)


def find_tensors(graph: Graph, names: Iterable[str] | str | None) -> tuple[int, ...]:
    return _find(graph, graph.activations, names, "layer or input")


def find_accumulators(graph: Graph, names: Iterable[str] | str | None) -> tuple[int, ...]:
    among = [node.output for node in graph.nodes if node.op.accumulates and graph.tensors[node.output].scaled]
    return _find(graph, among, names, "layer with an accumulator")


def numbers(model: IntegerModel) -> Numbers:
    """Return the model's arrays and its setups. The setups stay on the device from one call to the next."""
    if kept := vars(model).get("_numbers"):
        return kept
    found = Numbers(for_running(set_up(contents(model).program, model._quants)), model._quants, model._constants)
    if not is_traced(found):
        with jax.core.eval_context():
            setups = with_shortcuts(found.setups, model._graph, model._quants, model._constants)
            found = vars(model)["_numbers"] = jax.device_put(found._replace(setups=setups))
    return found


def out_of_range(model: IntegerModel, feeds: Feeds, state: State | None = None) -> dict[str, int]:
    layers, _ = examine(contents(model).program, model._quants, model._constants)
    return count_outside(model._graph, layers, numbers(model), feeds, state)


def reset_state(model: IntegerModel) -> State:
    return tuple(model._constants[index] for index, _ in model._graph.states)


def feed(model: IntegerModel, inputs: Sequence[Any]) -> tuple[Feeds, Callable[[AnyArray], AnyArray]]:
    """Convert a caller's inputs to rows of codes, and return a function that gives results the caller's layout."""
    graph = model._graph
    rows, join = as_rows(graph, inputs)
    return {i: as_codes(x, graph.tensors[i]) for i, x in zip(graph.inputs, rows, strict=True)}, join


def _deliver(y: Any, join: Callable[[AnyArray], AnyArray]) -> Any:
    """Return a result as a JAX array, unless it has 64 bits, which JAX does not have."""
    y = jax.tree.map(join, y)
    return jax.device_put(y) if isinstance(y, np.ndarray | np.generic) and y.dtype.itemsize < 8 else y


def run(model: IntegerModel, inputs: Sequence[Any], wanted: tuple[int, ...], summed: tuple[int, ...] = ()) -> list[Any]:
    """Return the codes of the tensors `wanted`, followed by the accumulators of the layers `summed`."""
    feeds, join = feed(model, inputs)
    return [_deliver(y, join) for y in execute(Request(model._graph, wanted, summed), numbers(model), feeds)[0]]
