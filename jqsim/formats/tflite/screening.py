"""What keeps a whole file from being read as integers: that it is float, is Vela's, or has weights of another kind."""

from collections.abc import Iterator, Sequence

from jqsim.formats.tflite import ethos_u
from jqsim.formats.tflite.builtins import BUILTINS, custom
from jqsim.formats.tflite.builtins.record import StoredOperator
from jqsim.formats.tflite.obstacles import Obstacle
from jqsim.formats.tflite.outline import layer_name
from jqsim.formats.tflite.tables import ABSENT, FileTensors
from jqsim.ir.op import Role

QUANTIZE_IT = (
    "Quantize it with `jqsim quantize FILE INPUT... --output OUT.tflite`, or read it in Python with jq.load_float."
)


def compiled_by_vela(operators: Sequence[StoredOperator]) -> Iterator[Obstacle]:
    for stored in operators:
        if stored.name == ethos_u.ETHOS_U:
            npu = ethos_u.accelerator(stored)
            target = f"the target {npu.rpartition('-')[0]}" if npu else "an ethos-u target"
            yield Obstacle(
                "vela",
                layer_name(stored),
                f"is Vela's output for an {npu or 'Ethos-U'}, whose commands jqsim cannot run. "
                f"For its integers, give jqsim the file that Vela was given, with {target}. "
                "`jqsim export FILE OUT.h` embeds this one in a C header.",
            )


def float_model(file: FileTensors, operators: Sequence[StoredOperator], ports: Sequence[int]) -> Obstacle | None:
    """A model with no quantized activation is float if all its ports are, or if a layer with weights gives floats."""
    tensors = file.tensors
    # A dynamic-range model may look up the codes of an embedding.
    results = [index for stored in operators if stored.name != "GATHER" for index in stored.outputs]
    if any(tensors[index].scaled for index in (*ports, *results)):
        return None
    if [stored.name for stored in operators] == [custom.DETECTION.name]:  # This has nothing to quantize.
        return None
    weighted = [
        stored
        for stored in operators
        if stored.name in BUILTINS and any(Role.WEIGHT in op.roles for op in BUILTINS[stored.name].ops)
    ]
    all_float = ports and all("float" in tensors[index].dtype for index in ports)
    if not all_float and not any("float" in tensors[index].dtype for stored in weighted for index in stored.outputs):
        return None
    if any(tensors[index].scaled for stored in weighted for index in stored.inputs if index != ABSENT):
        return Obstacle(
            "float", "", "This is a dynamic-range model, a float model in which only weights are quantized."
        )
    return Obstacle("float", "", "This is a float model: no activation is quantized.")


def unusual_operands(stored: StoredOperator) -> list[Obstacle]:
    """Operands that are stored in a way that jqsim does not read."""
    found = (stored.file.unusual(index) for index in stored.inputs if index != ABSENT)
    return [
        Obstacle(code, layer_name(stored), f"has {what}, and jqsim cannot read those.")
        for code, what in filter(None, found)
    ]
