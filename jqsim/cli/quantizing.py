"""`jqsim quantize`: turn a float or quantized file into a smaller, checked `.tflite` and a report."""

import os
from collections.abc import Sequence
from pathlib import Path

from jqsim import formats
from jqsim.cli.display import say
from jqsim.cli.stages import print_results, progress_bars
from jqsim.errors import Error, choose
from jqsim.lowering.rules import Rule
from jqsim.text import printable
from jqsim.training.config.schema import as_bytes
from jqsim.training.report.summary import check_failed, quantizing_rows, rules_in_python
from jqsim.training.run import quantizing


def quantize(
    path: Path,
    files: Sequence[Path],
    output: Path,
    target: str | None,
    weights: str | None,
    activations: str | None,
    flash: str | None,
    ram: str | None,
    refine: bool | None,
) -> int:
    """Quantize, write and print the results, and return the exit status."""
    if output.suffix.lower() != ".tflite":
        raise Error(f"--output writes a .tflite. End {str(output)!r} in .tflite.")
    # A file that fails its check gets another name, so that it replaces no good one and nobody ships it unawares.
    failed = output.with_suffix(".failed.tflite")
    for file in (output, _report(output), failed, _report(failed)):
        if os.path.exists(file) and any(os.path.exists(x) and file.samefile(x) for x in (path, *files)):
            raise Error(f"{printable(file)} is one of the inputs. Choose another --output.")
    formats.check_writable(output)
    formats.check_writable(_report(output))
    if activations is not None:
        choose("type of activations for a .tflite", activations, ("int8", "int16"))
    rules = [] if weights is None and activations is None else [Rule(weights=weights, activations=activations)]
    options = quantizing.Options(target, rules, _bytes("--flash", flash), _bytes("--ram", ram), refine)

    with progress_bars() as progress:
        result = quantizing.quantize(path, files, output.name, options, progress)
    has_failed = check_failed(result.metrics["runtime"])
    written = failed if has_failed else output
    formats.write_atomically(written, result.file)
    formats.write_atomically(_report(written), result.report)

    if result.metrics["budget"]:
        say("These rules for jq.prepare give the chosen widths:", *rules_in_python(result.rules))
    print_results(quantizing_rows(result.metrics), result.metrics)
    say(f"Wrote {written} and {_report(written)}.")
    if has_failed:
        say(f"The file failed its check, so {output} was not written.")
    return 1 if has_failed else 0


def _bytes(option: str, text: str | None) -> int | None:
    try:
        return None if text is None else as_bytes(text)
    except ValueError as error:
        raise Error(f"{option}: {error}.") from None


def _report(model: Path) -> Path:
    return model.with_suffix(".report.html")
