"""What has been released keeps working: every line of saved/interface.txt must stay true. Add lines; change none."""

import inspect
from pathlib import Path

import typer

import jqsim as jq
from jqsim import cli
from jqsim.engine.planes import BitPlanes
from jqsim.engine.ports import Port
from jqsim.training import config, schema

PINNED = Path(__file__).with_name("saved") / "interface.txt"


def parameters(name, thing):
    yield name
    made_by_users = inspect.isroutine(thing) or thing in (jq.Rule, jq.FixedScale)
    for place, p in enumerate(inspect.signature(thing).parameters.values() if made_by_users else ()):
        where = {p.KEYWORD_ONLY: "keyword", p.VAR_KEYWORD: "keywords"}.get(p.kind, place)
        yield f"{name} {where} {p.name}" + f"={p.default!r}" * (p.default is not p.empty)


def interface():
    for prefix, module in (("jq", jq), ("jq.vela", jq.vela), ("jq.tensors", jq.tensors)):
        for name in module.__all__:
            yield from parameters(f"{prefix}.{name}", getattr(module, name))
    for kind in (jq.FixedScale, jq.IntegerModel, jq.Rule, jq.Target, jq.TrainableModel, Port, BitPlanes):
        for name in {*vars(kind), *inspect.get_annotations(kind)}:
            if not name.startswith(("_", "tree_")):
                yield from parameters(f"{kind.__name__}.{name}", getattr(kind, name, None))
    for name, command in typer.main.get_command(cli.app).commands.items():
        for place, p in enumerate(command.params):
            yield f"jqsim {name} {p.opts[0] if p.opts[0].startswith('-') else place}" + " required" * p.required
    for section, keys in (config.SECTIONS | {"quantization.rules": schema.Rule}).items():
        yield from (f"config {section}.{key}={field.default!r}" for key, field in keys.model_fields.items())


def test_the_public_interface_is_the_pinned_one():
    found, pinned = set(interface()), set(PINNED.read_text().splitlines())
    assert not pinned - found, "This breaks programs that were written against a release."
    assert not found - pinned, "New names are a promise. If they are meant, add them to saved/interface.txt."
