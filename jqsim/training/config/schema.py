"""The keys of a config. docs/config.md is generated from their descriptions."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationInfo,
    model_validator,
)

from jqsim import targets
from jqsim.lowering.rules import Rule
from jqsim.training.cluster import Cluster

FORMAT_VERSION = 1


def _beside_config(path: str, info: ValidationInfo) -> str:
    """A relative path is taken from the folder of the config file."""
    if not path.strip() or "\0" in path:
        raise ValueError("give the path of a file or a folder")
    return str((info.context or {}).get("folder", Path()) / os.path.expanduser(path))


def _source(source: str, info: ValidationInfo) -> str:
    file, _, function = source.rpartition(":")
    if not file or not function.isidentifier():
        raise ValueError('write it as "model.py:build", a file and the function in it that builds the model')
    return f"{_beside_config(file, info)}:{function}"


def _held_out(value: Any, info: ValidationInfo) -> str | float:
    if isinstance(value, str):
        return _beside_config(value, info)
    if not (isinstance(value, float) and 0 < value < 1):
        raise ValueError(f"give a path in quotes, or a fraction of the training data such as 0.2, not {value!r}")
    return value


def _pattern(pattern: str) -> str:
    try:
        groups = re.compile(pattern).groups
    except re.error as error:
        raise ValueError(f"it is no regular expression: {error}") from None
    if groups != 1:
        raise ValueError("put one pair of parentheses around the part to take, as in '^([^_]+)_'")
    return pattern


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def as_bytes(size: Any) -> int:
    """A size such as 200000, "200k", "200kB" or "64KiB", in bytes."""
    text, count = str(size).lower().replace("_", "").removesuffix("b"), 0
    if re.fullmatch(r"[0-9]{1,12}|[0-9]{1,9}(\.[0-9]+)? ?[km]i?", text):
        count = int(TypeAdapter(ByteSize).validate_python(f"{text}b"))
    if not count:
        raise ValueError(f'give a positive number of bytes, or a size such as "200kB" or "64KiB", not {size!r:.80}')
    return count


def _key(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


File = Annotated[str, AfterValidator(_beside_config)]
HeldOut = Annotated[Any, PlainValidator(_held_out)]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Bytes = Annotated[int, BeforeValidator(as_bytes)]
Pattern = Annotated[str, AfterValidator(_pattern)]
PortType = Literal["int8", "uint8", "int16", "float32"]
Names = Annotated[list[str], BeforeValidator(_as_list), Field(min_length=1)]


class Section(BaseModel):
    """A table of the config. Unknown keys and values of the wrong type are refused."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False, validate_default=True)


class ModelSection(Section):
    """Give one of `source`, `name` and `file`. A built-in network may have up to 2^28 weights."""

    source: Annotated[str, AfterValidator(_source)] | None = _key(
        None, 'Your own NNX or Linen model, as `"FILE.py:FUNCTION"`.'
    )
    name: Literal["mlp", "resnet", "ds_cnn", "cnn_1d", "autoencoder", "transformer", "gru"] | None = _key(
        None,
        "A built-in network. `resnet` and `ds_cnn` take images, and `cnn_1d` rows of (time, channels). `transformer` "
        "and `gru` take either, and read an image line by line.",
    )
    file: File | None = _key(
        None,
        "A quantized `.tflite` to fine-tune, or a float `.tflite` or `.onnx` to start from. `train.float_epochs` is "
        "then 0 unless set. If it has state, each row starts from a reset.",
    )
    weights: File | None = _key(
        None,
        "An Orbax checkpoint or `.safetensors` to start from. `train.float_epochs` is then 0 unless set.",
    )
    width: Count | None = _key(
        None, "Units or channels of a built-in network. In the order above, the defaults are 128, 16, 64, 16 and 128."
    )
    depth: Annotated[int, Field(ge=1, le=256)] | None = _key(
        None,
        "Layers, stages or blocks of a built-in network. The defaults are 2, 3, 4, 3 and 2, which give "
        "MLPerf Tiny's ResNet-8 and DS-CNN.",
    )

    @model_validator(mode="after")
    def _one_model(self) -> Self:
        if [self.name, self.source, self.file].count(None) != 2:
            raise ValueError('give either source = "model.py:build", or a name such as "mlp", or file = "model.tflite"')
        if not self.name and (self.width or self.depth):
            raise ValueError("width and depth are for the built-in networks; leave them out")
        if self.file and self.weights:
            raise ValueError("a file holds its own weights; leave weights out")
        return self


class DataSection(Section):
    """Give `name`, or `train` and `test`. [Your data](data.md) describes the formats."""

    name: Literal["digits", "fashion-mnist", "vibration"] | None = _key(None, "A built-in data set.")
    directory: File | None = _key(
        None, "Where Fashion-MNIST's IDX files are, if not in `/usr/share/datasets/fashion-mnist`."
    )
    train: File | None = _key(
        None, "A `.npz`, `.npy`, IDX or CSV file, or a folder of recordings, images or CSV files."
    )
    test: HeldOut | None = _key(None, "A file or a folder, as for `train`; or a fraction of `train` to hold out.")
    validation: HeldOut | None = _key(None, "As for `test`. It is scored after each epoch, and never trained on.")
    split_by: Literal["file", "group"] | None = _key(
        None, "Hold out a fraction as whole files, or as whole groups such as speakers. By default, rows are held out."
    )
    label_pattern: Pattern | None = _key(
        None, "Folders: a regular expression whose one group finds the label in a file's name, such as `'^([^_]+)_'`."
    )
    group_pattern: Pattern | None = _key(None, "Folders: the same for a file's group, such as its speaker.")
    train_labels: File | None = _key(None, "A `.npy` or IDX file of labels or targets, where `train` has none.")
    test_labels: File | None = _key(None, "The same for `test`.")
    validation_labels: File | None = _key(None, "The same for `validation`.")
    task: Literal["classification", "regression", "autoencoder"] = _key(
        "classification", "The loss is cross-entropy for the first, and the mean squared error for the others."
    )
    classes: Names | None = _key(
        None, "The labels in the order of the model's outputs; or names for an array's indices."
    )
    normalize: Literal["auto", "none", "standard", "bytes"] = _key(
        "auto",
        "`standard` gives each channel, and regression's targets, mean 0 and deviation 1. `bytes` divides by 255. "
        "`auto` is `standard` for CSV, `bytes` for images and IDX bytes, a fixed scaling for recordings, "
        "and otherwise `none`.",
    )
    label: Names | None = _key(
        None,
        "CSV: the label column, or regression's columns. By default, the one named label, class, target or activity.",
    )
    columns: Names | None = _key(
        None, "CSV: the input columns, in order. By default, all others but time stamps and row numbers."
    )
    group: str | None = _key(None, "CSV: a column that names the recording or the subject. No window spans two.")
    window: Count | None = _key(None, "CSV: successive lines in one row, which is then (window, columns).")
    stride: Count | None = _key(None, "CSV: lines from one window's start to the next. By default, `window`.")
    header: bool = _key(True, 'CSV: whether a line names the columns. If not, they are `"1"`, `"2"` and so on.')
    delimiter: Literal[",", ";", "\t", "|", " "] | None = _key(None, "CSV: by default, found from the file.")
    decimal: Literal[".", ","] | None = _key(None, "CSV: by default, found from the file.")
    image_size: Annotated[list[Annotated[int, Field(ge=1, le=4096)]], Field(min_length=2, max_length=2)] | None = _key(
        None, "Images: resize to `[height, width]`. Without it, all must have one size."
    )
    colour: bool | None = _key(
        None, "Images: three channels or one. By default, three if any training image has colour."
    )
    sample_rate: Annotated[int, Field(ge=1000, le=96_000)] | None = _key(
        None, "Recordings: the rate in Hz to resample to. By default the commonest, but at most 16,000."
    )
    seconds: Annotated[float, Field(ge=0.03, le=60)] | None = _key(
        None, "Recordings: the length of a clip. By default it holds 95% of them whole, or is 2 if that is over 5."
    )
    bands: Annotated[int, Field(ge=1, le=256)] | None = _key(
        None, "Recordings: the count of mel bands. By default, 32."
    )

    @model_validator(mode="after")
    def _one_data_set(self) -> Self:
        given = [value is not None for value in (self.train, self.test)]
        if any(given) if self.name else not all(given):
            raise ValueError(
                'give either a name such as "digits", or both train and test; test = 0.2 holds out a fifth'
            )
        if self.directory and self.name != "fashion-mnist":
            raise ValueError('directory is for name = "fashion-mnist"; leave it out')
        if self.stride and not self.window:
            raise ValueError("stride needs a window")
        if self.split_by == "group" and not (self.group or self.group_pattern):
            raise ValueError('split_by = "group" needs group or group_pattern')
        if self.group_pattern and self.split_by != "group":
            raise ValueError('group_pattern is for split_by = "group"; add that')
        if self.split_by and not any(isinstance(part, float) for part in (self.test, self.validation)):
            raise ValueError("split_by needs a fraction for test or validation; leave it out")
        if self.classes and self.task != "classification":
            raise ValueError("classes is for classification; leave it out")
        for split in ("train", "test", "validation"):
            if getattr(self, f"{split}_labels") and not isinstance(getattr(self, split), str):
                raise ValueError(f"{split}_labels needs a file for {split}; leave it out")
        if sum(part for part in (self.test, self.validation) if isinstance(part, float)) >= 1:
            raise ValueError("test and validation leave nothing to train on; lower them")
        return self


class AugmentSection(Section):
    """Drawn afresh for each training row, after normalisation. An autoencoder's target has all but the noise."""

    flip: bool = _key(False, "Mirror half of the images from left to right.")
    shift: int = _key(0, "Move an image or a window by up to this many places, repeating its edge.", ge=0, le=4096)
    gain: float = _key(0.0, "Multiply each row by a factor within this much of 1.", ge=0, lt=1)
    noise: float = _key(0.0, "Add Gaussian noise of this standard deviation.", ge=0)
    time_shift: Annotated[float, Field(ge=0)] | None = _key(
        None, "Recordings: move the samples by up to this many seconds, before the front end. By default, 0.1."
    )
    volume: Annotated[float, Field(ge=0, le=100)] | None = _key(
        None, "Recordings: make them louder or quieter by up to this many dB. By default, 10."
    )
    background: Annotated[float, Field(ge=0, le=1)] | None = _key(
        None, "Recordings: the share that get background noise, 10 to 40 dB below them. By default, 0.5."
    )
    background_folder: File | None = _key(
        None, "Recordings of that noise. By default `_background_noise_` among the classes, or white and pink noise."
    )


class RuleSection(Section):
    """The fields of a `jq.Rule`."""

    pattern: str = ".*"
    weights: str | None = None
    activations: str | None = None
    per_channel: bool | None = None
    power_of_two: bool | None = None
    frozen: bool | None = None
    scale: float | None = None
    zero_point: int | None = None
    keep_zeros: bool | None = None

    @model_validator(mode="after")
    def _is_a_rule(self) -> Self:
        self.to_rule()
        return self

    def to_rule(self) -> Rule:
        return Rule(**self.model_dump())


class QuantizationSection(Section):
    """The arguments of [`jq.prepare`](models.md), and the fields of a [custom target](narrow.md#custom-targets)."""

    target: Annotated[str, AfterValidator(lambda name: targets.target(name).name)] = _key(
        "tflm",
        "The [runtime](reference.md) whose arithmetic is trained. A quantized `model.file` keeps its own by default.",
    )
    method: Literal["minmax", "percentile", "mse"] = _key("minmax", "How calibration chooses a range.")
    percentile: float = _key(
        99.99, "For the `percentile` method, the percentile that is the top of the range.", gt=50, le=100
    )
    calibration_rows: Count = _key(
        1024, "How many training rows, drawn at random, calibration sees. A budget and refining use up to 1,024."
    )
    learn_scales: bool = _key(True, "Whether scales train.")
    avoid_overflow: bool = _key(False, "Whether to bound the weights to the accumulator.")
    reestimate: bool | None = _key(
        None, "Whether to fit BatchNorm's statistics to the quantized layers. By default, at 4 bits or fewer."
    )
    rounding: str | None = _key(None, "The rescale's rule, in place of the target's.")
    multiplier_bits: int | None = _key(None, "The multiplier's width, in place of the target's.")
    accumulator_bits: int | None = _key(None, "The accumulator's width, in place of the target's.")
    overflow: str | None = _key(None, 'What that accumulator does when it overflows: `"wrap"` or `"saturate"`.')
    rules: list[RuleSection] | None = _key(
        None, 'Tables with the fields of a [rule](narrow.md#rules), such as `[{ pattern = "head", weights = "int4" }]`.'
    )
    flash: Bytes | None = _key(
        None,
        'The most bytes that `model.tflite` may have, as a number or such as `"200kB"` or `"64KiB"`. The run then '
        "[chooses the widths](training.md#budgets-refining-and-distillation) that `rules` leave open.",
    )
    ram: Bytes | None = _key(None, "The same for TFLite Micro's tensor arena.")
    refine: bool = _key(
        False, "Whether to fit the integers to the float model with `jq.refine`, before exact training."
    )
    lowering: Literal[1, 2] = _key(
        2,
        "The version of the steps from a float model to integer layers. With 1, an input of bytes gets no pinned "
        "scale. A resumed run or sweep keeps its own by default.",
    )

    @model_validator(mode="after")
    def _is_a_target(self) -> Self:
        self.chosen_target()
        return self

    def has_budget(self) -> bool:
        return bool(self.flash or self.ram)

    def chosen_target(self) -> targets.Target:
        changes = self.model_dump(include={"rounding", "multiplier_bits", "accumulator_bits", "overflow"})
        return targets.target(self.target).replace(**changes)

    def chosen_rules(self) -> list[Rule]:
        return [rule.to_rule() for rule in self.rules or ()]

    def prepare_arguments(self) -> dict[str, Any]:
        """The keyword arguments for `jq.prepare`."""
        keys = {"method", "percentile", "learn_scales", "avoid_overflow", "reestimate", "lowering"}
        options = self.model_dump(include=keys)
        return {"target": self.chosen_target(), "rules": self.chosen_rules(), **options}


class TrainSection(Section):
    """AdamW. Each phase warms up for a tenth of its steps, then decays to zero by a cosine."""

    float_epochs: int = _key(
        10, "Epochs in float. For fewer than 3,000 recordings the default is more, up to 100.", ge=0, le=10**6
    )
    qat_epochs: int = _key(3, "Epochs on the exact integers.", ge=0, le=10**6)
    batch_size: Count = _key(
        64,
        "Rows in a step, over all devices. Each epoch shuffles, and leaves out the rows that do not fill a batch. For "
        "recordings the default is 32.",
    )
    seed: int = _key(
        0, "For the initial weights, the shuffling, the augmentation and the calibration rows.", ge=0, lt=2**32
    )
    float_learning_rate: float = _key(3e-3, "The peak learning rate in float.", gt=0)
    qat_learning_rate: float = _key(1e-4, "The peak learning rate on the exact integers.", gt=0)
    weight_decay: float = _key(0.01, "The weight decay. It applies to kernels only.", ge=0)
    distillation: float = _key(
        0.0,
        "In exact training, the share of the loss that is taken against the float model, and not against the labels.",
        ge=0,
        le=1,
    )
    checkpoint_seconds: float = _key(15.0, "The time between checkpoints.", ge=0)


class ExportSection(Section):
    """The [types at the ends](firmware.md#port-types) of the saved model. They do not change training."""

    input_type: PortType | None = _key(None, "By default, that of the input's codes. `uint8` needs 8-bit codes.")
    output_type: PortType | None = _key(None, "The same for the output.")


class DistributedSection(Section):
    """For [several processes](devices.md#several-processes). The command's flags of the same names win."""

    coordinator: str | None = _key(None, '`"HOST:PORT"`, where process 0 listens.')
    processes: int | None = _key(None, "How many processes there are.")
    process_index: int | None = _key(None, "The number of this process, from 0.")
    detect_cluster: bool = _key(
        False, "Let JAX fill in the rest from Slurm, Open MPI, Kubernetes or a cloud's metadata."
    )

    def cluster(self) -> Cluster:
        return Cluster(**self.model_dump())


class Config(Section):
    format_version: Literal[1] = 1
    model: ModelSection
    data: DataSection
    augment: AugmentSection = AugmentSection()
    quantization: QuantizationSection = QuantizationSection()
    train: TrainSection = TrainSection()
    export: ExportSection = ExportSection()
    distributed: DistributedSection = DistributedSection()

    def with_lowering(self, version: int) -> Self:
        """The config with this version of lowering, unless it names one itself."""
        if "lowering" in self.quantization.model_fields_set:
            return self
        return self.model_copy(update={"quantization": self.quantization.model_copy(update={"lowering": version})})

    def to_toml(self) -> str:
        """The config as text. It leaves out `distributed`, which belongs to one process and not to the run."""
        text = tomli_w.dumps(self.model_dump(exclude_none=True, exclude={"distributed"}))
        return text.encode(errors="replace").decode()  # TOML cannot hold the bytes of a path that are not UTF-8.
