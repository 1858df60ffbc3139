"""Read the lines and the numbers of a CSV file, whatever its encoding, delimiter and decimal mark."""

import codecs
import collections
import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from jqsim.errors import Error, cannot_read, suggestion
from jqsim.formats import text
from jqsim.training.config.schema import DataSection
from jqsim.training.data.labels import canonical
from jqsim.training.messages import IF_MISSING

MAX_LINE_LENGTH = 2**20  # In characters.
_SAMPLE_LINES = 200  # The delimiter and the header are found from this many lines.
_NUMBER = re.compile(r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?", re.ASCII)
# A number such as 1,250, whose mark may separate either decimals or thousands.
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
_FLOAT32_MAX = 3.4e38


def _encoding(path: Path, notes: list[str]) -> str:
    """The encoding that the file's first bytes indicate, or Windows-1252 if it turns out not to be UTF-8."""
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
    """The line's cells without surrounding spaces. Empty cells at the end are dropped."""
    if '"' in line:
        line = line.strip() if delimiter == " " else line
        cells = [c.strip() for c in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    else:
        cells = line.split() if delimiter == " " else [c.strip() for c in line.split(delimiter)]
    while cells and not cells[-1]:
        cells.pop()
    return cells


class CsvFile:
    """A CSV file. `names` has the names of its columns, and iterating gives its lines of data."""

    def __init__(self, path: Path, keys: DataSection, expected: Sequence[str], notes: list[str]) -> None:
        """Find the file's encoding, its delimiter and its header. `expected` has names that the header may hold."""
        self.path, self._decimal = path, keys.decimal
        self._marks: dict[str, tuple[int, str]] = {}  # For each decimal mark, the first line and cell that have it.
        self._mark_is_decimal = bool(keys.decimal)  # True once it is certain that the mark does not group thousands.
        try:
            self._encoding = _encoding(path, notes)
        except OSError as error:
            raise cannot_read(path, error, IF_MISSING) from None
        sample = list(itertools.islice(self._lines(), _SAMPLE_LINES))
        if not sample:
            raise Error(f"{path} is empty. Give a file with a header and some rows.")
        # The delimiter is the first one that splits a typical line into several cells.
        for delimiter in keys.delimiter or "\t;|, ":
            rows = [(number, cells) for number, line in sample if (cells := self._cells(number, line, delimiter))]
            counts = collections.Counter(len(cells) for _, cells in rows)
            width = max(counts, key=lambda n: (counts[n], n), default=0)
            self._delimiter = delimiter
            if width > 1:
                break
        self.names, self._header_line = [str(n + 1) for n in range(width)], 0
        if keys.header:
            self._find_header(rows, width, {*map(canonical, expected)})

    def _find_header(self, rows: list[tuple[int, list[str]]], width: int, expected: set[str]) -> None:
        """The header is the first full line with an expected name, or else the last full line before the numbers."""
        header = None
        for number, cells in rows:
            names = [cells[0].lstrip("# "), *cells[1:]]
            if len(cells) < width or not all(names[1:width]):  # Only a column of row numbers may lack a name.
                continue
            if expected & {*map(canonical, names)}:
                header = number, names
                break
            if 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) >= width:
                break
            header = number, names
        if header is None:
            raise Error(
                f"{self.path}: no header above line {number if rows else 1} names all {width} columns. Add one; or set "
                'data.header = false, and the columns are named "1", "2" and so on; or set data.delimiter.'
            )
        self._header_line, self.names = header

    def _lines(self) -> Iterator[tuple[int, str]]:
        """Each line that is not blank, with its number. A typographic minus becomes "-", and invisible marks go."""
        with self.path.open(encoding=self._encoding, errors="replace") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_LENGTH + 1), ""), 1):
                if len(line) > MAX_LINE_LENGTH:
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
        """The index of the column `name`, which the config key `key` asked for."""
        found = [index for index, own in enumerate(self.names) if canonical(own) == canonical(name)]
        if len(found) > 1:
            raise self.error(self._header_line, f"two columns are named {name!r}. Rename one")
        if not found:
            raise Error(
                f"{self.path} has no column {name!r}.{suggestion(name, map(canonical, self.names))} "
                f"Its columns are: {', '.join(self.names[:30])}. Correct the file, or {key}."
            )
        return found[0]

    def __iter__(self) -> Iterator[tuple[int, list[str] | None]]:
        """Each line under the header as its number, from 1, and its cells. A repeat of the header has None as cells."""
        width, header = len(self.names), [*map(canonical, self.names)]
        for number, line in self._lines():
            if number <= self._header_line or not (cells := self._cells(number, line, self._delimiter)):
                continue
            ends_as_header = cells[-1].casefold() == self.names[-1].casefold()  # This quick test spares the full one.
            if self._header_line and ends_as_header and [*map(canonical, cells)] == header:
                yield number, None
            elif line.count('"') % 2:
                raise self.error(number, "a quotation mark is not closed. Close it or remove it")
            elif len(cells) < width and line.lstrip().startswith("#"):
                continue
            elif len(cells) > width or (len(cells) < width and line.count(self._delimiter) < width - 1):
                problem = f"it has {len(cells)} cell(s) for {width} columns. Correct or remove the line"
                if len(cells) > width:
                    problem += ". With decimal commas, separate cells by semicolons"
                raise self.error(number, problem)
            else:
                yield number, cells + [""] * (width - len(cells))
        self._check_marks()

    def number(self, line: int, cells: list[str], column: int, is_target: bool) -> float:
        cell = cells[column]
        if not _NUMBER.fullmatch(cell) or abs(value := float(cell.replace(",", "."))) > _FLOAT32_MAX:
            problem = f"holds {cell!r:.40}, which is not a plain finite number" if cell else "is empty"
            way_out = "remove the line" if is_target else "leave the column out of data.columns"
            raise self.error(line, f"column {self.names[column]!r} {problem}. Correct it, or {way_out}")
        if "." in cell or "," in cell:
            self._marks.setdefault("." if "." in cell else ",", (line, cell))
            self._mark_is_decimal = self._mark_is_decimal or not _AMBIGUOUS.fullmatch(cell)
        return value

    def _check_marks(self) -> None:
        """The file must use one decimal mark, and that must not be mistakable for a separator of thousands."""
        first_mark = next(iter(self._marks), ".")
        usual = self._decimal or first_mark
        for mark, (line, cell) in self._marks.items():
            if mark != usual:
                raise self.error(line, f"{cell!r} has {mark!r}, and the decimal mark is {usual!r}. Use one mark only")
            if not self._mark_is_decimal and (mark == "," or self._delimiter == ";"):
                raise self.error(
                    line,
                    f"the {mark!r} in {cell!r} may mark decimals or group thousands. "
                    f'Set data.decimal = "{mark}", or save the numbers without grouping',
                )
