"""The lines and the numbers of a CSV file, in whatever dialect it was saved."""

import codecs
import collections
import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from jqsim.errors import Error, suggestion
from jqsim.formats import text
from jqsim.training.config.schema import Data
from jqsim.training.data.labels import plain

MOST_LINE = 2**20  # Characters.
_SAMPLE = 200  # The header is among this many lines.
_NUMBER = re.compile(r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?", re.ASCII)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
_FLOAT32_MAX = 3.4e38


def _encoding(path: Path, notes: list[str]) -> str:
    with path.open("rb") as file:
        start = file.read(2**16)
        name = text.encoding(start)
        if name == "utf-8-sig" and b"\0" in start:
            raise Error(f"{path} is not text, an array or an IDX file. Save it as CSV in UTF-8.")
        decoder, rest = codecs.getincrementaldecoder(name)(), iter(lambda: file.read(2**20), b"")
        try:
            for block in itertools.chain([start], rest, [b""]):
                decoder.decode(block, final=not block)
        except UnicodeDecodeError:
            if name != "utf-8-sig":
                raise Error(f"{path} is cut short or damaged. Save it again, as UTF-8.") from None
            notes.append(f"{path} is not UTF-8, and was read as Windows-1252.")
            return "cp1252"
    return name


def _split(line: str, delimiter: str) -> list[str]:
    """Stripped cells, without the empty ones at the end."""
    if '"' in line:
        line = line.strip() if delimiter == " " else line
        cells = [c.strip() for c in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    else:
        cells = line.split() if delimiter == " " else [c.strip() for c in line.split(delimiter)]
    while cells and not cells[-1]:
        cells.pop()
    return cells


class Sheet:
    """Iterating gives each line under the header that has data: its number, from 1, and its cells."""

    def __init__(self, path: Path, keys: Data, expected: Sequence[str], notes: list[str]) -> None:
        """The header is the first full line with one of the names `expected`, or else the first full line of words."""
        self.path, self._decimal = path, keys.decimal
        self._marks: dict[str, tuple[int, str]] = {}  # Each decimal mark's first line and cell.
        self._sure = bool(keys.decimal)  # That the mark does not group thousands.
        try:
            self._encoding = _encoding(path, notes)
        except OSError as error:
            raise Error(f"Cannot read {path}: {error.strerror}. Paths are relative to the config.") from None
        sample = list(itertools.islice(self._lines(), _SAMPLE))
        if not sample:
            raise Error(f"{path} is empty. Give a file with a header and some rows.")
        for delimiter in keys.delimiter or "\t;|, ":
            rows = [(number, cells) for number, line in sample if (cells := self._cells(number, line, delimiter))]
            counts = collections.Counter(len(cells) for _, cells in rows)
            width, self._delimiter = max(counts, key=lambda n: (counts[n], n), default=0), delimiter
            if width > 1:
                break
        self.names, self._start = [str(n + 1) for n in range(width)], 0
        if keys.header:
            self._find_header(rows, width, {*map(plain, expected)})

    def _find_header(self, rows: list[tuple[int, list[str]]], width: int, expected: set[str]) -> None:
        named = []
        for number, cells in rows:
            names, numbers = [cells[0].lstrip("# "), *cells[1:]], sum(bool(_NUMBER.fullmatch(c)) for c in cells)
            full = len(cells) >= width and all(names[1:width])
            if full and expected & {*map(plain, names)}:
                named = [(number, names)]
                break
            if full and 2 * numbers >= width:
                break
            named += [(number, names)] * full
        if not named:
            raise Error(
                f"{self.path}: no header above line {number if rows else 1} names all {width} columns. Add one; or set "
                'data.header = false, and the columns are named "1", "2" and so on; or set data.delimiter.'
            )
        self._start, self.names = named[-1]

    def _lines(self) -> Iterator[tuple[int, str]]:
        with self.path.open(encoding=self._encoding, errors="replace") as file:
            for number, line in enumerate(iter(lambda: file.readline(MOST_LINE + 1), ""), 1):
                if len(line) > MOST_LINE:
                    raise self.error(
                        number, "it has more than 1,048,576 characters, the limit. Use a .npy for such rows"
                    )
                if line.strip():
                    yield number, line.rstrip("\n").replace("\u2212", "-").replace("\ufeff", "").replace("\x1a", "")

    def _cells(self, number: int, line: str, delimiter: str) -> list[str]:
        try:
            return _split(line, delimiter)
        except csv.Error as error:
            raise self.error(number, f"{error}. Correct that line") from None

    def error(self, line: int, problem: str) -> Error:
        return Error(f"{self.path}: line {line}: {problem}.")

    def column(self, name: str, key: str) -> int:
        found = [index for index, own in enumerate(self.names) if plain(own) == plain(name)]
        if len(found) > 1:
            raise self.error(self._start, f"two columns are named {name!r}. Rename one")
        if not found:
            raise Error(
                f"{self.path} has no column {name!r}.{suggestion(name, map(plain, self.names))} "
                f"Its columns are: {', '.join(self.names[:30])}. Correct the file, or {key}."
            )
        return found[0]

    def __iter__(self) -> Iterator[tuple[int, list[str] | None]]:
        """The header, where it comes again, has None for its cells."""
        width, header = len(self.names), [*map(plain, self.names)]
        for number, line in self._lines():
            if number <= self._start or not (cells := self._cells(number, line, self._delimiter)):
                continue
            if self._start and cells[-1].casefold() == self.names[-1].casefold() and [*map(plain, cells)] == header:
                yield number, None
            elif line.count('"') % 2:
                raise self.error(number, "a quotation mark is not closed. Close it or remove it")
            elif len(cells) < width and line.lstrip().startswith("#"):
                continue
            elif len(cells) > width or (len(cells) < width and line.count(self._delimiter) < width - 1):
                raise self.error(
                    number,
                    f"it has {len(cells)} cell(s) for {width} columns. Correct or remove the line"
                    + ". With decimal commas, separate cells by semicolons" * (len(cells) > width),
                )
            else:
                yield number, cells + [""] * (width - len(cells))
        self._check_marks()

    def number(self, line: int, cells: list[str], column: int) -> float:
        cell = cells[column]
        if not _NUMBER.fullmatch(cell) or abs(value := float(cell.replace(",", "."))) > _FLOAT32_MAX:
            problem = f"holds {cell!r:.40}, which is not a plain finite number" if cell else "is empty"
            raise self.error(
                line, f"column {self.names[column]!r} {problem}. Correct it, or leave the column out of data.columns"
            )
        if mark := "." if "." in cell else "," if "," in cell else "":
            self._marks.setdefault(mark, (line, cell))
            self._sure = self._sure or not _THOUSANDS.fullmatch(cell)
        return value

    def _check_marks(self) -> None:
        usual = self._decimal or [*self._marks, "."][0]
        for mark, (line, cell) in self._marks.items():
            if mark != usual:
                raise self.error(line, f"{cell!r} has {mark!r}, and the decimal mark is {usual!r}. Use one mark only")
            if not self._sure and (mark == "," or self._delimiter == ";"):
                raise self.error(
                    line,
                    f"the {mark!r} in {cell!r} may mark decimals or group thousands. "
                    f'Set data.decimal = "{mark}", or save the numbers without grouping',
                )
