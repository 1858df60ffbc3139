"""Write docs/config.md from the schema: python tools/config_page.py"""

import json
from pathlib import Path
from typing import Any

from jqsim.training.config.reading import SECTIONS

HEAD = """# Config keys

<!-- tools/config_page.py generates this page from jqsim/training/config/schema.py. -->

A config is a TOML file of at most 1 MiB, nested at most 32 deep. Paths are relative to it, even with `--set`.
A leading `~` is the home folder.
`format_version` at the top is optional, and is 1. `[sweep]` is described under [Experiments](training.md#sweeps).
"""
BOUNDS = {"minimum": "at least", "exclusiveMinimum": "above", "maximum": "at most", "exclusiveMaximum": "below"}


def limits(described: dict[str, Any]) -> str:
    """A sentence with the range of a number, or of each number in a list, from the key's JSON schema."""
    bounds = dict(described)
    for kind in described.get("anyOf", ()):
        bounds |= kind.get("items", kind)
    parts = [f"{words} {number(bounds[key])}" for key, words in BOUNDS.items() if key in bounds]
    return f" {' and '.join(parts).capitalize()}." if parts else ""


def number(value: float) -> str:
    return f"2^{int(value).bit_length() - 1}" if value >= 2**31 else f"{value:,}"


def page() -> str:
    parts = [HEAD]
    for name, section in SECTIONS.items():
        parts.append(f"## `[{name}]`\n\n{section.__doc__}\n\n| key | default | meaning |\n|---|---|---|")
        described = section.model_json_schema(mode="serialization")["properties"]
        for key, field in section.model_fields.items():
            choices = [x for kind in described[key].get("anyOf", [described[key]]) for x in kind.get("enum", ())]
            names = ", ".join(f"`{json.dumps(x)}`" for x in choices).replace("|", "\\|")
            listed = f" One of {names}." if choices else ""
            default = "" if field.default is None else f"`{json.dumps(field.default)}`"
            parts.append(f"| `{key}` | {default} | {field.description}{listed}{limits(described[key])} |")
        parts.append("")
    return "\n".join(parts)


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs/config.md").write_text(page(), encoding="utf-8")
