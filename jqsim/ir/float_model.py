"""The float model: what every source produces, and what every lowering pass takes and returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jax import Array

from jqsim.ir.composite import Bound, Part
from jqsim.ir.expressions import Expr, Path
from jqsim.ir.graph import Graph
from jqsim.ir.origin import Origin


@dataclasses.dataclass(frozen=True, eq=False)
class FloatModel:
    """A graph whose constants are expressions of float variables. Integer keys are indices of the graph's tensors.

    A source gives each tensor the type float32, int32 if it holds indices, or bool for a condition. The last pass
    of lowering replaces float32 by the integer type that the tensor will have. No tensor has a scale until calibration.

    Attributes:
        weights: The expression for each constant.
        variables: The arrays that the expressions read.
        trainable: The variables that an optimiser may change.
        origins: Where in the user's model each input and layer comes from.
        output_tree: The pytree structure in which the user's model returns its outputs.
        statistics: For each BatchNorm, the variables that hold its running mean and its running variance.
        parts: The tensors that come from the expansion of a composite.
        bounds: The tensors whose range is known without calibration.
        wide: The tensors that have 16 bits unless a rule says otherwise.
        powers_of_two: The tensors whose scales must be powers of two.
        keyed_inputs: The inputs that are named by their keys in a dict. No pass changes their indices.
        lowering: The oldest version of lowering that gives these layers.
    """

    graph: Graph
    weights: Mapping[int, Expr]
    variables: Mapping[Path, Array]
    trainable: frozenset[Path]
    origins: Mapping[int, Origin]
    output_tree: Any
    statistics: tuple[tuple[Path, Path], ...] = ()
    parts: Mapping[int, Part] = dataclasses.field(default_factory=dict)
    bounds: Mapping[int, Bound] = dataclasses.field(default_factory=dict)
    wide: frozenset[int] = frozenset()
    powers_of_two: frozenset[int] = frozenset()
    keyed_inputs: tuple[int, ...] = ()
    lowering: int = 1
