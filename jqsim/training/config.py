"""The config of a training run: its schema, and reading and writing it."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from jqsim import targets
from jqsim.errors import Error, suggestion
from jqsim.qat import rules

FORMAT_VERSION = 1


def _beside_config(path: str, info: ValidationInfo) -> str:
    return str((info.context or {}).get("folder", Path()) / Path(path).expanduser())


def _source(source: str, info: ValidationInfo) -> str:
    file, _, function = source.rpartition(":")
    if not file or not function.isidentifier():
        raise ValueError('write it as "model.py:build", a file and the function in it that builds the model')
    return f"{_beside_config(file, info)}:{function}"


File = Annotated[str, AfterValidator(_beside_config)]
Count = Annotated[int, Field(ge=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False, validate_default=True)


class Model(Section):
    name: Literal["mlp", "resnet", "ds_cnn"] | None = None
    source: Annotated[str, AfterValidator(_source)] | None = None
    file: File | None = None
    width: Count | None = None
    depth: Count | None = None

    @model_validator(mode="after")
    def _one_model(self) -> Self:
        if [self.name, self.source, self.file].count(None) != 2:
            raise ValueError(
                'give either name = "mlp", "resnet" or "ds_cnn", or source = "model.py:build", or file = "model.tflite"'
            )
        if not self.name and (self.width or self.depth):
            raise ValueError("width and depth are for the built-in networks; leave them out")
        return self


class Data(Section):
    name: Literal["digits", "fashion-mnist"] | None = None
    directory: File | None = None
    train: File | None = None
    test: File | None = None

    @model_validator(mode="after")
    def _one_data_set(self) -> Self:
        if [self.train, self.test].count(None) != (2 if self.name else 0):
            raise ValueError('give either name = "digits" or "fashion-mnist", or both train and test files')
        if self.directory and self.name != "fashion-mnist":
            raise ValueError('directory is for name = "fashion-mnist"; leave it out')
        return self


class Rule(Section):
    pattern: str = ".*"
    weights: str | None = None
    activations: str | None = None
    per_channel: bool | None = None
    power_of_two: bool | None = None

    @model_validator(mode="after")
    def _is_a_rule(self) -> Self:
        self.built()
        return self

    def built(self) -> rules.Rule:
        return rules.Rule(**self.model_dump())


class Quantization(Section):
    target: Annotated[str, AfterValidator(lambda name: targets.target(name).name)] = "tflm"
    method: Literal["minmax", "percentile", "mse"] = "minmax"
    percentile: Annotated[float, Field(gt=50, le=100)] = 99.99
    calibration_rows: Count = 1024
    learn_scales: bool = True
    avoid_overflow: bool = False
    reestimate: bool | None = None
    rounding: str | None = None
    multiplier_bits: int | None = None
    accumulator_bits: int | None = None
    overflow: str | None = None
    rules: list[Rule] | None = None

    @model_validator(mode="after")
    def _is_a_target(self) -> Self:
        self.chosen_target()
        return self

    def chosen_target(self) -> targets.Target:
        changes = self.model_dump(include={"rounding", "multiplier_bits", "accumulator_bits", "overflow"})
        return targets.target(self.target).replace(**changes)

    def arguments(self) -> dict[str, Any]:
        """For `jq.prepare`."""
        options = self.model_dump(include={"method", "percentile", "learn_scales", "avoid_overflow", "reestimate"})
        return {"target": self.chosen_target(), "rules": [rule.built() for rule in self.rules or ()], **options}


class Train(Section):
    float_epochs: Annotated[int, Field(ge=0)] = 10
    qat_epochs: Annotated[int, Field(ge=0)] = 3
    batch_size: Count = 64
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    float_learning_rate: Annotated[float, Field(gt=0)] = 3e-3
    qat_learning_rate: Annotated[float, Field(gt=0)] = 1e-4
    weight_decay: Annotated[float, Field(ge=0)] = 0.01


class Config(Section):
    format_version: Literal[1] = 1
    model: Model
    data: Data
    quantization: Quantization = Quantization()
    train: Train = Train()

    def to_toml(self) -> str:
        return tomli_w.dumps(self.model_dump(exclude_none=True))


def read_config(path: Path, settings: Sequence[str] = ()) -> Config:
    return validate(path, read_keys(path, settings))


def read_keys(path: Path, settings: Sequence[str]) -> dict[str, Any]:
    """The TOML at `path`, with each "section.key=value" of `settings` applied."""
    try:
        raw = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. Give the path of a TOML config.") from None
    except UnicodeDecodeError:
        raise Error(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise Error(f"{path} is not valid TOML: {error}. Correct that line.") from None
    for setting in settings:
        _apply(raw, setting)
    if isinstance(version := raw.get("format_version"), int) and version > FORMAT_VERSION:
        raise Error(f"{path} has format_version {version}, which needs a newer jqsim. Upgrade jqsim.")
    return raw


def validate(path: Path, raw: dict[str, Any]) -> Config:
    """The config of one run, with its paths made absolute."""
    try:
        return Config.model_validate(raw, context={"folder": path.absolute().parent})
    except ValidationError as error:
        raise Error("\n  ".join([f"{path} needs correcting:", *map(_explain, error.errors())])) from None


def _apply(raw: dict[str, Any], setting: str) -> None:
    name, equals, text = (part.strip() for part in setting.partition("="))
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text  # A bare word: the shell has taken its quotes.
    set_key(raw, name if equals else "", value, f"--set {setting}")


def set_key(raw: dict[str, Any], name: str, value: Any, source: str) -> None:
    """A number in the dotted name picks from a list, as in quantization.rules.0.weights."""
    *path, key = name.split(".")
    table: Any = raw
    try:
        for part in path:
            table = table[int(part)] if isinstance(table, list) else table.setdefault(part, {})
    except (ValueError, IndexError, AttributeError):
        table = None
    if not (path and key and isinstance(table, dict)):
        raise Error(f"Cannot apply {source}. Write it as section.key=value, such as train.seed=1.")
    table[key] = value


def _explain(problem: Any) -> str:
    *sections, key = map(str, problem["loc"])
    name = ".".join([*sections, key])
    match problem["type"]:
        case "extra_forbidden":
            section: Any = Config.model_fields[sections[0]].annotation if sections else Config
            keys = list((Rule if "rules" in sections else section).model_fields) + ["sweep"] * (not sections)
            return f"{name}: there is no such key.{suggestion(key, keys)} The keys here are: {', '.join(keys)}."
        case "missing":
            return f"{name}: add a [{name}] section."
        case "model_type":
            return f"{name}: write it as a section, [{name}]."
        case "value_error":
            return f"{name}: {str(problem['ctx']['error']).removesuffix('.')}."
    return f"{name}: {problem['msg'].replace('Input should', 'it must')}, not {problem['input']!r}."
