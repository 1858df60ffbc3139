"""Print the tables of docs/studies.md. A run that was stopped goes on from what its folder holds."""

import argparse
import json
import statistics
from pathlib import Path

from methods import Arithmetic, Seed

from jqsim.cli.cache import use_compilation_cache

WIDTHS = [("int8", "int8"), ("int4", "int8"), ("int4", "int4"), ("int2", "int2"), ("binary", "int2")]
ACCUMULATORS = [("int8", None), ("int8", 20), ("int8", 16), ("int4", None), ("int4", 16)]
COLUMNS = ("post_training", "refined", "blind", "fake", "exact")
# Each table's rows, and its columns, which are methods of `Seed`.
STUDIES = {
    "Weights and activations": (
        [Arithmetic(*types) for types in WIDTHS],
        ("post_training", "refined", "from_int8", "fake", "exact"),
    ),
    "Accumulators": ([Arithmetic(dtype, dtype, accumulator_bits=bits) for dtype, bits in ACCUMULATORS], COLUMNS),
    "The bound alone": ([Arithmetic(accumulator_bits=16)], ("fake_bounded", "exact")),
    "Multipliers": ([Arithmetic(multiplier_bits=bits) for bits in (None, 4, 2, 1)], COLUMNS),
}
Scores = dict[str, float]  # The test accuracy for each "row column", and for "float".


def measure(number: int, folder: Path) -> Scores:
    """One seed's scores. Each is stored as soon as it is known."""
    file = folder / "scores.json"
    scores = json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}
    cells = {
        f"{row.name} {column}": (row, column)
        for rows, columns in STUDIES.values()
        for row in rows
        for column in columns
    }
    if missing := [key for key in cells if key not in scores]:
        seed = Seed(number, folder)
        scores["float"] = seed.accuracy(seed.net)
        for key in missing:
            row, column = cells[key]
            scores[key] = seed.accuracy(getattr(seed, column)(row))
            file.write_text(json.dumps(scores, indent=2), encoding="utf-8")
            print(f"seed {number}, {key}: {scores[key]:.2%}", flush=True)
    return scores


def summary(seeds: list[Scores], key: str) -> str:
    percents = [100 * scores[key] for scores in seeds]
    spread = f" ± {statistics.stdev(percents):.2f}" if len(percents) > 1 else ""
    return f"{statistics.fmean(percents):.2f}{spread}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2, help="how many seeds")
    parser.add_argument("--out", type=Path, default=Path("runs/studies"), help="the folder for the runs")
    arguments = parser.parse_args()
    use_compilation_cache()
    seeds = [measure(number, arguments.out / f"seed{number}") for number in range(arguments.seeds)]
    print(f"\nFloat: {summary(seeds, 'float')}")
    for title, (rows, columns) in STUDIES.items():
        print(f"\n## {title}\n\n| row | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
        for row in rows:
            cells = [summary(seeds, f"{row.name} {column}") for column in columns]
            print(f"| {', '.join(str(part) for part in row if part)} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
