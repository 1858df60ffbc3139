"""What the three studies share: run the config's sweep, and print its table with the blind models beside it."""

import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

import jqsim as jq
from jqsim.training.config.reading import read_config
from jqsim.training.config.schema import Config


def on_target(run: Path, config: Config) -> float:
    """The accuracy of the model that `run` trained, on the arithmetic of another config."""
    (file,) = run.glob("model.*")
    model = jq.load(file, config.quantization.chosen_target())
    with np.load(run / "test.npz") as test:
        return float((np.asarray(model(test["inputs"])).argmax(1) == test["labels"]).mean())


def study(script: str, wide: Callable[[str], str], blind: Callable[[Path, Config], float]) -> None:
    """`wide` names a cell's counterpart on the usual arithmetic, and `blind` scores that one's run on the cell's."""
    config = Path(script).with_suffix(".toml")
    out = Path(sys.argv[1]) if sys.argv[1:] else Path("runs", config.stem)
    subprocess.run([sys.executable, "-m", "jqsim", "train", config, "--out", out], check=True)
    print("| cell | float | post-training | blind | exact |\n|---|---|---|---|---|")
    for row in json.loads((out / "results.json").read_text(encoding="utf-8"))["rows"]:
        runs = sorted((out / row["folder"]).glob("seed*"))
        scores = [blind(out / wide(row["folder"]) / run.name, read_config(run / "resolved.toml")) for run in runs]
        row |= {"blind_mean": statistics.fmean(scores), "blind_spread": statistics.stdev(scores)}
        stages = ("float", "ptq", "blind", "qat")
        cells = (f"{100 * row[f'{stage}_mean']:.2f} ± {100 * row[f'{stage}_spread']:.2f}" for stage in stages)
        print("|", " | ".join([*row["settings"].values(), *cells]), "|", flush=True)
