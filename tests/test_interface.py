"""What has been released keeps working: every line of saved/interface.txt must stay true. Add lines; change none."""

import inspect
from pathlib import Path

import typer

import jqsim as jq
from jqsim import cli
from jqsim.engine.planes import BitPlanes
from jqsim.engine.ports import Port
from jqsim.training.config import reading as config
from jqsim.training.config import schema
from jqsim.vectors.specs import SPECS

PINNED = Path(__file__).with_name("saved") / "interface.txt"


def parameters(name, thing):
    """The name itself, and the position, name and default of each parameter that users pass."""
    yield name
    if not inspect.isroutine(thing) and thing not in (jq.Rule, jq.FixedScale):
        return
    for place, parameter in enumerate(inspect.signature(thing).parameters.values()):
        where = {parameter.KEYWORD_ONLY: "keyword", parameter.VAR_KEYWORD: "keywords"}.get(parameter.kind, place)
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name} {where} {parameter.name}{default}"


def library():
    for prefix, module in (("jq", jq), ("jq.vela", jq.vela), ("jq.tensors", jq.tensors)):
        for name in module.__all__:
            yield from parameters(f"{prefix}.{name}", getattr(module, name))
    for kind in (jq.FixedScale, jq.IntegerModel, jq.Rule, jq.Target, jq.TrainableModel, Port, BitPlanes):
        for name in {*vars(kind), *inspect.get_annotations(kind)}:
            if not name.startswith(("_", "tree_")):
                yield from parameters(f"{kind.__name__}.{name}", getattr(kind, name, None))


def commands():
    for name, command in typer.main.get_command(cli.app).commands.items():
        for place, parameter in enumerate(command.params):
            flag_or_place = parameter.opts[0] if parameter.opts[0].startswith("-") else place
            yield f"jqsim {name} {flag_or_place}{' required' if parameter.required else ''}"


def config_keys():
    for section, keys in (config.SECTIONS | {"quantization.rules": schema.RuleSection}).items():
        for key, field in keys.model_fields.items():
            yield f"config {section}.{key}={field.default!r}"


def plan_keys():
    """The keys of a test plan's cases, for each `op_type`."""
    for op_type, spec in SPECS.items():
        for key, field in spec.model_fields.items():
            default = " required" if field.is_required() else f"={field.get_default(call_default_factory=True)!r}"
            yield f"plan {op_type}.{field.alias or key}{default}"


def test_the_public_interface_is_the_pinned_one():
    found = {*library(), *commands(), *config_keys(), *plan_keys()}
    pinned = set(PINNED.read_text().splitlines())
    assert not pinned - found, "This breaks programs that were written against a release."
    assert not found - pinned, "New names are a promise. If they are meant, add them to saved/interface.txt."
