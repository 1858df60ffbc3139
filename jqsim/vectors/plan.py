"""Read a test plan: suites of cases, in CMSIS-NN's JSON or the same as TOML."""

import json
import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from jqsim.errors import Error, cannot_read, choose, suggestion
from jqsim.text import printable
from jqsim.vectors.specs import SPECS, Spec

FORMAT_VERSION = 1  # This is the version of a plan, and of the report beside the vectors.
_MAX_BYTES = 2**24


def read_plan(path: Path) -> list[Spec]:
    """Read the cases of a plan. A case inherits every key of its suite that it does not set itself."""
    specs: dict[str, Spec] = {}
    for number, suite in enumerate(_suites(path, _parse(path)), 1):
        tests = suite.get("tests")
        if not (isinstance(tests, list) and all(isinstance(test, dict) for test in tests)):
            raise Error(f"{printable(path)}: suite {number} needs `tests`, a list of cases that each have a `name`.")
        for position, test in enumerate(tests, 1):
            keys = {key: value for key, value in suite.items() if key != "tests"} | test
            try:
                spec = _spec(keys)
            except Error as error:
                where = repr(keys["name"]) if isinstance(keys.get("name"), str) else f"{position} of suite {number}"
                raise Error(f"{printable(path)}, case {where}: {error}") from None
            if specs.setdefault(spec.name.upper(), spec) is not spec:
                raise Error(
                    f"{printable(path)} has two cases named {spec.name!r}, if letter case is ignored. Rename one."
                )
    if not specs:
        raise Error(f"{printable(path)} has no cases. Give a suite some `tests`.")
    return list(specs.values())


def _parse(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if data[4:8] == b"TFL3" or data.startswith(b"PK\x03\x04"):
            raise Error(f"{printable(path)} is a model. Give an input after it, as a .npy or .npz.")
        if len(data) > _MAX_BYTES:
            raise Error(f"{printable(path)} passes a plan's limit of 16 MiB. Split it.")
        text, suffix = data.decode("utf-8-sig"), path.suffix.lower()
        if suffix not in (".json", ".toml"):
            raise Error(f"The name {str(path)!r} does not say what form the plan has. End it in .json or .toml.")
        return tomllib.loads(text) if suffix == ".toml" else json.loads(text, object_pairs_hook=_without_conflicts)
    except OSError as error:
        raise cannot_read(path, error) from None
    except UnicodeDecodeError:
        raise Error(f"{printable(path)} is not UTF-8 text. Save the plan as UTF-8.") from None
    except Error:
        raise
    except (ValueError, RecursionError) as error:
        raise Error(f"{printable(path)} is not valid {path.suffix[1:].upper()}: {error}. Correct it there.") from None


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if table.setdefault(key, value) != value:
            raise ValueError(f"one object gives {key!r} two values")
    return table


def _suites(path: Path, plan: Any) -> list[dict[str, Any]]:
    """Find the list of suites. TOML cannot have a list at the top level, so there it is under one key of any name."""
    if isinstance(plan, dict):
        if (version := plan.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise Error(
                f"{printable(path)} has format_version {version!r}, and this jqsim reads {FORMAT_VERSION}. "
                "Upgrade jqsim."
            )
        if "tests" in plan:
            plan = [plan]
        elif len(plan) == 1:
            (plan,) = plan.values()
    if not (isinstance(plan, list) and all(isinstance(suite, dict) for suite in plan)):
        raise Error(
            f"{printable(path)} must be a list of suites: in TOML, [[suites]] tables, each with its [[suites.tests]]."
        )
    return plan


def _spec(keys: dict[str, Any]) -> Spec:
    if "op_type" not in keys:
        raise Error(f"it has no op_type. Choose from: {', '.join(SPECS)}.")
    kind = SPECS[choose("op_type", keys["op_type"], SPECS)]
    try:
        return kind.model_validate(keys)
    except ValidationError as error:
        problems = {problem["loc"][0]: problem for problem in reversed(error.errors())}
        raise Error(" ".join(_explain(problem, kind) for problem in reversed(problems.values()))) from None


def _explain(problem: Any, kind: type[Spec]) -> str:
    key = str(problem["loc"][0])
    match problem["type"]:
        case "extra_forbidden":
            return f"There is no key {key!r} for this op_type.{suggestion(key, kind.model_fields)}"
        case "missing":
            return f"Add the key {key}."
        case "value_error":
            return f"{problem['ctx']['error']}."
    return f"{key} {problem['msg'].replace('Input should', 'must')}, not {problem['input']!r}."
