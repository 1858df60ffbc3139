"""The `jqsim` command. Each subcommand imports its own code when it runs, so that `--help` is quick."""

import errno
import os
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

import jqsim
from jqsim.cli.cache import use_compilation_cache
from jqsim.errors import Error
from jqsim.text import printable

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _path(given: str) -> Path:
    """A shell leaves `~` as it is inside quotes and after `--out=`, and Windows's always does."""
    return Path(os.path.expanduser(given))


def _path_argument(metavar: str, help: str) -> Any:
    return typer.Argument(parser=_path, metavar=metavar, help=help)


def _path_option(metavar: str, help: str) -> Any:
    return typer.Option(parser=_path, metavar=metavar, help=help)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"jqsim {jqsim.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Train Flax models on the exact integer arithmetic of the device that will run them, and run any
    quantized .tflite as each runtime would.

    Exit status: 0 on success, 1 when a check finds a difference or a problem, 2 for a refused input.
    """


Coordinator = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="To share the work among processes: where process 0 listens.")
]
Processes = Annotated[int | None, typer.Option(metavar="N", help="How many processes there are.")]
ProcessIndex = Annotated[int | None, typer.Option(metavar="I", help="The number of this process, from 0.")]
DetectCluster = Annotated[
    bool, typer.Option("--detect-cluster", help="Let JAX find those three from Slurm, Open MPI or a cloud.")
]


def _given(**flags: Any) -> dict[str, Any]:
    """The flags that the user gave. The others must not override the config."""
    return {key: value for key, value in flags.items() if value is not None and value is not False}


@app.command()
def init(directory: Annotated[Path, _path_argument("DIR", "The project's folder.")]) -> None:
    """Write a config.toml and a model.py that train as they are."""
    from jqsim.cli.starting import init

    init(directory)


@app.command()
def train(
    config: Annotated[Path, _path_argument("CONFIG", "A TOML config, such as `jqsim init` writes.")],
    out: Annotated[Path | None, _path_option("DIR", "The run's folder. By default, a new one under runs/.")] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in train.seed=1. May be repeated."),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the run in --out, or else with the config's latest.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the run in --out, or else the config's latest.")
    ] = False,
    coordinator: Coordinator = None,
    processes: Processes = None,
    process_index: ProcessIndex = None,
    detect_cluster: DetectCluster = False,
) -> None:
    """Train in float, then on the exact integers, and export a .tflite."""
    if resume and overwrite:
        raise Error("--resume keeps a run and --overwrite replaces it. Give one of them.")
    from jqsim.cli.training import train
    from jqsim.training.run.folder import Mode

    use_compilation_cache()
    flags = _given(
        coordinator=coordinator, processes=processes, process_index=process_index, detect_cluster=detect_cluster
    )
    mode: Mode = "new"
    if resume:
        mode = "resume"
    elif overwrite:
        mode = "overwrite"
    raise typer.Exit(train(config, out, settings or [], mode, flags))


ModelArgument = Annotated[Path, _path_argument("MODEL", "A quantized .tflite, or a .jqsim.")]
InputsArgument = Annotated[
    list[Path], _path_argument("INPUT...", "A .npy or .npz for each input of the model, or one .npz.")
]
TargetOption = Annotated[
    str | None,
    typer.Option(
        metavar="T",
        help="tflm, tflm-single, cmsis-nn, cmsis-nn-single, cmsis-nn-tflm-single, esp-nn, litert-ref, litert-xnnpack, "
        "litert-arm64, litert-cortex-a53, tosa, tosa-single, ethos-u55, ethos-u65, ethos-u85, or an older release such "
        "as tflm@2026-10-09. By default the file's own, or tflm.",
    ),
]
SignatureOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Which of the file's signatures to take. `inspect` lists them.")
]
SequenceOption = Annotated[bool, typer.Option("--sequence", help="Carry the model's state from each row to the next.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, with every name and number in full.")]


@app.command()
def quantize(
    model: Annotated[Path, _path_argument("MODEL", "An ONNX file, or a float or quantized .tflite.")],
    inputs: Annotated[
        list[Path],
        _path_argument("INPUT...", "Typical rows to calibrate on: a .npy or .npz for each input, or one .npz."),
    ],
    output: Annotated[Path, _path_option("OUT.tflite", "The file to write. OUT.report.html is written beside it.")],
    target: Annotated[
        str | None, typer.Option(metavar="T", help="The runtime that will run it, as for `run`. By default tflm.")
    ] = None,
    weights: Annotated[
        str | None, typer.Option(metavar="W", help="The type of all weights, such as int4. By default int8.")
    ] = None,
    activations: Annotated[
        str | None,
        typer.Option(metavar="A", help="int8 or int16 for all layers. By default int8, and int16 where it is needed."),
    ] = None,
    flash: Annotated[
        str | None,
        typer.Option(metavar="N", help="Choose widths so that the file has at most N bytes, such as 200k or 64KiB."),
    ] = None,
    ram: Annotated[str | None, typer.Option(metavar="N", help="The same for TFLite Micro's tensor arena.")] = None,
    refine: Annotated[
        bool | None,
        typer.Option(
            "--refine/--no-refine", help="Fit the integers to the float model. By default, unless it is large and int8."
        ),
    ] = None,
) -> None:
    """Quantize a model or narrow a quantized one, check the file on its runtime, and write a report."""
    from jqsim.cli.quantizing import quantize

    use_compilation_cache()
    raise typer.Exit(quantize(model, inputs, output, target, weights, activations, flash, ram, refine))


@app.command()
def run(
    model: ModelArgument,
    inputs: Annotated[
        list[Path],
        _path_argument(
            "INPUT...",
            "A .npy or .npz for each input of the model, or one .npz. For a model in its run's folder, also "
            "recordings, images or CSV logs, or a folder of them.",
        ),
    ],
    target: TargetOption = None,
    signature: SignatureOption = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="The inputs are raw values: apply the preprocessing.json beside the model.")
    ] = False,
    output: Annotated[
        Path | None, _path_option("FILE.npz", "Write output0, output1 and so on here, and print less.")
    ] = None,
    labels: Annotated[Path | None, _path_option("FILE", "Class indices, to report accuracy.")] = None,
    sequence: SequenceOption = False,
    tensor: Annotated[
        list[str] | None, typer.Option(metavar="LAYER", help="Also give this layer's codes, or all. May be repeated.")
    ] = None,
    accumulator: Annotated[
        list[str] | None,
        typer.Option(metavar="LAYER", help="Also give this layer's accumulators, or all. May be repeated."),
    ] = None,
    check_range: Annotated[
        bool, typer.Option("--check-range", help="Count the values that overflow, or that TOSA leaves undefined.")
    ] = False,
    coordinator: Coordinator = None,
    processes: Processes = None,
    process_index: ProcessIndex = None,
    detect_cluster: DetectCluster = False,
) -> None:
    """Compute a model's outputs exactly as a runtime would."""
    from jqsim.cli.running import run
    from jqsim.training.cluster import Cluster, joined

    use_compilation_cache()
    with joined(Cluster(coordinator, processes, process_index, detect_cluster), "Start them all again."):
        status = run(
            model,
            inputs,
            target,
            signature,
            raw,
            output,
            labels,
            sequence,
            tensor or [],
            accumulator or [],
            check_range,
        )
    raise typer.Exit(status)


@app.command()
def inspect(
    model: ModelArgument, target: TargetOption = None, signature: SignatureOption = None, as_json: JsonOption = False
) -> None:
    """List the layers, and flag what a runtime may get wrong."""
    from jqsim.cli.inspecting import inspect

    raise typer.Exit(inspect(model, target, signature, as_json))


@app.command()
def diff(
    model: ModelArgument,
    inputs: InputsArgument,
    targets: Annotated[tuple[str, str] | None, typer.Option(metavar="A B", help="Compare these two targets.")] = None,
    observed: Annotated[
        Path | None,
        _path_option("FILE", "Outputs dumped from a device, to find the target that gives them."),
    ] = None,
    write_inputs: Annotated[
        Path | None,
        _path_option("FILE", "With --observed, an .npz for inputs that tell the targets in doubt apart."),
    ] = None,
    signature: SignatureOption = None,
    sequence: SequenceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Explain where two runtimes, or a device, differ."""
    from jqsim.cli.diffing import against_observed, between_targets

    use_compilation_cache()
    if write_inputs and not observed:
        raise Error("--write-inputs needs --observed FILE. Give that, or leave it out.")
    if targets and not observed:
        raise typer.Exit(between_targets(model, signature, inputs, targets, sequence, as_json))
    if observed and not targets:
        raise typer.Exit(against_observed(model, signature, inputs, observed, write_inputs, sequence, as_json))
    raise Error("diff needs one of --targets A B and --observed FILE.")


@app.command()
def export(
    model: ModelArgument,
    out: Annotated[Path, _path_argument("OUT", "The file to write: a .h, a .tosa, a .tflite or a .jqsim.")],
    inputs: Annotated[
        list[Path] | None,
        _path_argument("INPUT", "For a header's check, inputs as for `run`. By default, random codes."),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(metavar="T", help="Whose integers it must give. By default the file's own, or tosa or tflm."),
    ] = None,
    signature: SignatureOption = None,
    input_type: Annotated[
        str | None, typer.Option(metavar="TYPE", help="uint8, int8, int16 or float32. By default the model's own.")
    ] = None,
    output_type: Annotated[str | None, typer.Option(metavar="TYPE", help="The same, for the outputs.")] = None,
) -> None:
    """Write a model as a C header for TFLite Micro, as a TOSA 1.0 graph, or with other types at its ends."""
    from jqsim.cli.exporting import export

    use_compilation_cache()
    export(model, out, inputs or [], target, signature, input_type, output_type)


@app.command()
def vectors(
    source: Annotated[Path, _path_argument("PLAN|MODEL", "A test plan in JSON or TOML, or a .tflite or .jqsim model.")],
    out: Annotated[Path, _path_option("DIR", "Where each case or layer gets its folder.")],
    inputs: Annotated[list[Path] | None, _path_argument("INPUT", "With a model, its inputs, as for `run`.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="For a plan's data. By default 0.")] = None,
    target: Annotated[
        str | None,
        typer.Option(metavar="T", help="Whose integers are expected. By default cmsis-nn, or a model's own."),
    ] = None,
    signature: SignatureOption = None,
) -> None:
    """Write test vectors: the cases of a plan, or every layer of a model on an input."""
    from jqsim.cli.vectors import vectors

    use_compilation_cache()
    vectors(source, inputs or [], out, seed, target, signature)


@app.command()
def selftest(
    gpu_paths: Annotated[bool, typer.Option("--gpu-paths", help="Make a CPU run the code meant for a GPU.")] = False,
) -> None:
    """Check this device against known answers from the runtimes."""
    from jqsim.cli.selftest import selftest

    raise typer.Exit(selftest(gpu_paths))


def _shown(message: object) -> str:
    """A message may have several lines, but no other control character reaches the terminal."""
    return "\n".join(printable(line) for line in str(message).split("\n"))


def main() -> None:
    """Run the command. A refusal or a full disk gets a message and the exit status 2, and no traceback."""
    # The output's encoding may lack the letters of a name. Python already treats stderr in this way.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    warnings.formatwarning = lambda message, *_, **__: f"jqsim: warning: {_shown(message)}\n"
    try:
        app(prog_name="jqsim")
    except Error as error:
        print(f"jqsim: {_shown(error)}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        print(f"jqsim: {error.strerror}, for working files. Make room, or set TMPDIR, and run again.", file=sys.stderr)
        sys.exit(2)
