"""Read a config, and explain its mistakes."""

import os
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from jqsim.errors import Error, cannot_read, suggestion
from jqsim.formats.text import decode
from jqsim.text import printable
from jqsim.training import folders
from jqsim.training.config.schema import FORMAT_VERSION, Config, RuleSection
from jqsim.training.messages import one_line_errors

MAX_BYTES = 2**20
MAX_NESTING = 32
_RECORDINGS_SEEN = 30_000  # By default, float training goes through about this many recordings.
_NUMBER_OR_BOOL = re.compile(r"[-+]?\d[\d_]*(\.\d+)?([eE][-+]?\d+)?|true|false")
SECTIONS: dict[str, Any] = {
    name: field.annotation for name, field in Config.model_fields.items() if name != "format_version"
}


def read_config(path: Path, settings: Sequence[str] = ()) -> Config:
    return validate(path, read_keys(path, settings))


def read_stored_config(path: Path) -> Config:
    """A config that a run wrote. Those from before lowering had versions do not name theirs."""
    return read_config(path).with_lowering(1)


@one_line_errors()
def read_keys(path: Path, settings: Sequence[str]) -> dict[str, Any]:
    """The TOML at `path`, with each "section.key=value" of `settings` applied."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise cannot_read(path, error, "Give the path of a TOML config.") from None
    if len(data) > MAX_BYTES:
        raise Error(f"{path} is larger than 1 MiB, the limit for a config. Give the path of a TOML config.")
    text = decode(data, path)
    try:
        raw = _parse(text, str(path))
    except tomllib.TOMLDecodeError as error:
        raise Error(f"{path} is not valid TOML: {error}. Correct that line.{_syntax_hint(text, error)}") from None
    for setting in settings:
        _apply_setting(raw, setting)
    if isinstance(version := raw.get("format_version"), int) and version > FORMAT_VERSION:
        raise Error(f"{path} has format_version {version}, which needs a newer jqsim. Upgrade jqsim.")
    return raw


def _syntax_hint(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Advice on the usual mistakes, if the line at fault has one. An error without a line is at the end."""
    place = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1 if place else -1]
    if "\u201c" in line:
        return ' Use plain "quotes".'
    return " Write paths with / or in 'single quotes'." if "\\" in line else ""


def _parse(text: str, source: str) -> dict[str, Any]:
    """Parse TOML that is nested no deeper than the limit."""
    too_deep = Error(f"{source} nests more than {MAX_NESTING} deep, the limit for a config. Flatten it.")
    # The parser's time is quadratic in the parts of a dotted key, so those are counted first.
    without_strings_and_comments = re.sub(r""""(?:[^"\\\n]|\\.)*+"?|'[^'\n]*+'?|#.*""", "", text)
    if any(part.count(".") > MAX_NESTING for part in re.split(r"[\n=,]", without_strings_and_comments)):
        raise too_deep
    try:
        raw = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except tomllib.TOMLDecodeError:
        raise
    except ValueError:
        raise Error(f"{source} has a number of thousands of digits. Correct it.") from None
    if _is_deeper_than(MAX_NESTING, raw):
        raise too_deep
    return raw


def _is_deeper_than(levels: int, value: Any) -> bool:
    if not isinstance(value, dict | list):
        return False
    members = value.values() if isinstance(value, dict) else value
    return any(levels == 0 or _is_deeper_than(levels - 1, member) for member in members)


def validate(path: Path, raw: dict[str, Any]) -> Config:
    """The config of one run, with its paths made absolute."""
    try:
        config = Config.model_validate(raw, context={"folder": path.absolute().parent})
    except ValidationError as error:
        lines = [f"{path} needs correcting:", *map(_explain, error.errors()[:20])]
        raise Error("\n  ".join(map(printable, lines))) from None
    if (config.model.weights or config.model.file) and "float_epochs" not in config.train.model_fields_set:
        config = _with_defaults(config, "train", float_epochs=0)
    return _for_recordings(config)


def _with_defaults(config: Config, section: str, **values: Any) -> Config:
    """The config with these values for the keys of a section that it does not set itself."""
    keys = getattr(config, section)
    unset = {name: value for name, value in values.items() if name not in keys.model_fields_set}
    return config.model_copy(update={section: keys.model_copy(update=unset)})


@one_line_errors()
def _for_recordings(config: Config) -> Config:
    """Recordings are augmented by default, and a small set of them needs more epochs."""
    if not config.data.train or not os.path.isdir(root := Path(config.data.train)):
        return config
    files = folders.walk(root)
    if folders.commonest_kind(files) != "audio":
        return config
    epochs = min(max(_RECORDINGS_SEEN // len(folders.of_kind(files, "audio")), 10), 100)
    config = _with_defaults(config, "train", float_epochs=epochs, batch_size=32)
    return _with_defaults(config, "augment", time_shift=0.1, volume=10.0, background=0.5)


def _apply_setting(raw: dict[str, Any], setting: str) -> None:
    name, equals, text = (part.strip() for part in setting.partition("="))
    try:
        value = _parse(f"value = {text}", f"--set {name}")["value"]
    except tomllib.TOMLDecodeError:
        value = text  # This is a string whose quotes the shell has removed.
    set_key(raw, name if equals else "", value, f"--set {setting}")


def set_key(raw: dict[str, Any], name: str, value: Any, source: str) -> None:
    """Set the key with a dotted `name`. A number in the name indexes a list, as in quantization.rules.0.weights."""
    *path, key = name.split(".")
    table: Any = raw
    try:
        for part in path:
            table = table[int(part)] if isinstance(table, list) else table.setdefault(part, {})
    except (ValueError, IndexError, AttributeError):
        table = None
    if not (path and key and isinstance(table, dict)):
        raise Error(f"Cannot apply {printable(source)}. Write it as section.key=value, such as train.seed=1.")
    table[key] = value


def _unknown_key(sections: list[str], key: str) -> str:
    """Explain a key that does not exist in the table that `sections` leads to."""
    section: Any = Config
    keys = [*Config.model_fields, "sweep"]
    if sections:
        section = RuleSection if "rules" in sections else SECTIONS[sections[0]]
        keys = list(section.model_fields)
    homes = [name for name, other in SECTIONS.items() if key.lower() in other.model_fields and other is not section]
    hint = f" It belongs under [{homes[0]}]." if homes and key.lower() not in keys else suggestion(key, keys)
    return f"there is no such key.{hint} The keys here are: {', '.join(keys)}."


def _explain(problem: Any) -> str:
    """One of pydantic's errors, in the config's terms."""
    *sections, key = map(str, problem["loc"])
    name, given = ".".join([*sections, key]), problem["input"]
    match problem["type"]:
        case "extra_forbidden":
            return f"{name}: {_unknown_key(sections, key)}"
        case "missing":
            return f"{name}: add a [{name}] section."
        case "model_type":
            return f"{name}: write it as a section, [{name}]."
        case "value_error":
            return f"{name}: {str(problem['ctx']['error']).removesuffix('.')}."
        case "literal_error":
            hint = suggestion(str(given), re.findall(r"'([^']+)'", problem["ctx"]["expected"]))
        case "int_type" | "float_type" | "bool_type" if isinstance(given, str) and _NUMBER_OR_BOOL.fullmatch(given):
            hint = " Leave out the quotes."
        case "bool_type":
            hint = " Write true or false."
        case "string_type" if not isinstance(given, dict | list):
            hint = " Put it in quotes."
        case _:
            hint = ""
    return f"{name}: {problem['msg'].replace('Input should', 'it must')}, not {given!r:.80}.{hint}"
