"""Choose which of a runtime's own operators may stand in for the several layers that capture makes of them."""

from collections.abc import Callable

from jqsim import targets
from jqsim.errors import Error
from jqsim.ir.float_model import FloatModel
from jqsim.kernels.plain import Plain
from jqsim.ops.blocks import DepthToSpace, SpaceToDepth
from jqsim.ops.movement import MirrorPad
from jqsim.ops.resize import ResizeBilinear, ResizeNearest
from jqsim.targets import Target
from jqsim.targets.rows import rows

Kinds = frozenset[str]

_KINDS = frozenset(op.kind for op in (ResizeBilinear, ResizeNearest, MirrorPad, DepthToSpace, SpaceToDepth))
_TFLITE_RUNTIMES = ("tflm", "litert-ref", "litert-xnnpack")


def with_builtins(lower: Callable[[Kinds, Target], FloatModel], target: Target) -> FloatModel:
    """Call `lower` with as many kinds of these operators as the model can have.

    A layer's type is known only after lowering. So the model is lowered as if the target had them all in int16 too, and
    lowered again without any kind that turns out to need that.
    """
    kinds = _kinds_that_run(target, "int8")
    narrow_only = kinds - _kinds_that_run(target, "int16")
    lenient = Target(target.name, (*targets.all_rows(target), *rows(" ".join(sorted(narrow_only)), "int16", Plain())))
    try:
        model = lower(kinds, lenient)
        while too_wide := _kinds_in_int16(model) & narrow_only & kinds:
            kinds -= too_wide
            model = lower(kinds, lenient)
    except Error as error:
        try:  # A rule may be meant for one of the layers that such an operator replaces.
            return lower(frozenset(), target)
        except Error:
            raise error from None
    return model


def _kinds_that_run(target: Target, dtype: str) -> Kinds:
    """Those that the target runs on this type. For a `.tflite`, the other runtimes must be able to load them too."""
    if target.name.startswith("ethos"):
        return frozenset()  # Vela leaves some of them to the CPU, whereas the layers that they replace suit the NPU.
    runtimes = [target] if target.name.startswith("tosa") else [target, *map(targets.target, _TFLITE_RUNTIMES)]
    return frozenset(kind for kind in _KINDS if all(_runs(runtime, kind, dtype) for runtime in runtimes))


def _runs(target: Target, kind: str, dtype: str) -> bool:
    row = targets.look_up(target, kind, dtype, ())
    return row is not None and row.kernel is not None


def _kinds_in_int16(model: FloatModel) -> set[str]:
    graph = model.graph
    return {node.op.kind for node in graph.all_nodes if graph.tensors[node.output].dtype == "int16"}
