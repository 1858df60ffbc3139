"""Read the rows and the numbers of a CSV file, whatever its delimiter and decimal mark."""

import collections
import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jqsim.errors import Error, cannot_read, suggestion
from jqsim.formats import text
from jqsim.training.config.schema import DataSection
from jqsim.training.data.labels import canonical
from jqsim.training.messages import IF_MISSING

MAX_LINE_LENGTH = 2**20  # In characters.
_SAMPLE_LINES = 200  # The delimiter and the header are found from this many lines.
_NO_DELIMITER = "\x1f"  # A file of one column is split at this, which no text has.
_NUMBER = re.compile(r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?", re.ASCII)
# A number such as 1,250, whose mark may separate either decimals or thousands.
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
_UNIT = re.compile(
    r"\(.*\)|\[.*\]|[-%]|[mμunkh]?(s|g|v|a|w|t|m|pa|hz|bar|rad)(/s(ec)?(\^?2)?)?|°?[cfk]|(deg|°)(/s|c)?"
    r"|sec|dps|rpm|lux|ppm|db"
)
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")
_UNDECODED = re.compile("[\udc80-\udcff]")
_FLOAT32_MAX = 3.4e38


class Record(NamedTuple):
    """One row of the file, which a quoted cell may spread over several lines."""

    line: int  # The number of its first line, from 1.
    cells: list[str]  # They have no surrounding spaces, and empty cells at the end are dropped.
    written: int  # This count of the cells includes those empty ones.
    is_ended: bool  # Whether a line break follows it.


def _pattern(record: Record) -> tuple[bool, ...]:
    """Which cells start as a number, a date or a time does."""
    return tuple(bool(_NUMBER.match(cell)) for cell in record.cells)


class CsvFile:
    """A CSV file. `names` has the names of its columns, and iterating gives its rows of data."""

    def __init__(self, path: Path, keys: DataSection, expected: Sequence[str], notes: list[str]) -> None:
        """Find the file's delimiter and its header. `expected` has names that the header may hold."""
        self.path, self._decimal = path, keys.decimal
        self._marks: dict[str, tuple[int, str]] = {}  # For each decimal mark, the first line and cell that have it.
        self._mark_is_decimal = bool(keys.decimal)  # True once it is certain that the mark does not group thousands.
        try:
            self._encoding = text.encoding_of_file(path)
        except OSError as error:
            raise cannot_read(path, error, IF_MISSING) from None
        if self._encoding == text.WINDOWS:
            notes.append(f"{path} is not UTF-8, and was read as Windows-1252.")
        sample = list(itertools.islice(self._lines(), _SAMPLE_LINES))
        if not sample:
            raise Error(f"{path} is empty. Give a file with a header and some rows.")
        self._delimiter, width = self._find_delimiter([line for _, line in sample], keys.delimiter)
        # Each line is parsed alone, since a title may have a quotation mark that is never closed.
        records = [record for line in sample for record in self._records(iter([line]), is_checked=False)]
        self.names, self._header_line = [str(n + 1) for n in range(width)], 0
        if keys.header:
            self._find_header(records, width, {*map(canonical, expected)})
        below = [record for record in records if record.line > self._header_line]
        # A line that starts with "#" is a comment, unless the first column's own values do.
        marked = [record for record in below if record.cells[0].startswith("#")]
        is_label = canonical(self.names[0]) in {*map(canonical, keys.label or ("label", "class"))}
        self._has_marked_values = is_label or 2 * len(marked) > len(below)
        self.sample = [record.cells for record in below if len(record.cells) == width and record not in marked]

    def _find_delimiter(self, lines: Sequence[str], given: str | None) -> tuple[str, int]:
        """The first delimiter that splits a typical line into several cells, and the count of those."""
        is_one_number = self._decimal == "," and 2 * sum(bool(_NUMBER.fullmatch(x.strip())) for x in lines) > len(lines)
        for self._delimiter in given or ("" if is_one_number else "\t;|, "):
            records = (record for line in lines for record in self._records(iter([(0, line)]), is_checked=False))
            counts = collections.Counter(len(record.cells) for record in records)
            width = max(counts, key=lambda n: (counts[n], n), default=0)
            if width > 1 or given:
                return self._delimiter, width
        return _NO_DELIMITER if is_one_number else ",", 1

    def _find_header(self, records: Sequence[Record], width: int, expected: set[str]) -> None:
        """The header is the first full line with an expected name, or else the last full line before the data.

        A line of units is not taken for the header, so reading it as data then names it.
        """
        header, line, usual = None, 1, collections.Counter(map(_pattern, records)).most_common(1)
        for record in records:
            line, names = record.line, [record.cells[0].lstrip("# "), *record.cells[1:]]
            if len(names) < width or not all(names[1:width]):  # Only a column of row numbers may lack a name.
                continue
            if expected & {*map(canonical, names)}:
                header = line, names
                break
            is_like_data = any(_pattern(record)) and _pattern(record) == usual[0][0] and usual[0][1] > 1
            if is_like_data or 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in record.cells) >= width:
                break
            if header and header[0] == line - 1 and 2 * sum(bool(_UNIT.fullmatch(canonical(x))) for x in names) > width:
                break
            header = line, names
        if header is None:
            raise Error(
                f"{self.path}: no header above line {line} names all {width} columns. Add one; or set "
                'data.header = false, and the columns are named "1", "2" and so on; or set data.delimiter.'
            )
        self._header_line, self.names = header

    def _lines(self) -> Iterator[tuple[int, str]]:
        """Each line that is not blank, with its number. A typographic minus becomes "-", and invisible marks go."""
        with self.path.open(encoding=self._encoding, errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_LENGTH + 1), ""), 1):
                if not line.isascii() and _UNDECODED.search(line) and "\0" not in line:
                    raise self.error(
                        number, f"it is not {self._encoding}, as the lines above it are. Save the file as UTF-8"
                    )
                if "\0" in line:
                    raise Error(
                        f"{self.path} is not text, an array or an IDX file, or is damaged. Save it as CSV in UTF-8."
                    )
                if len(line) > MAX_LINE_LENGTH:
                    raise self.error(
                        number, "it has more than 1,048,576 characters, the limit. Use a .npy for such rows"
                    )
                if line.strip():
                    yield number, line.replace("\u2212", "-").replace("\ufeff", "").replace("\x1a", "")

    def _records(self, lines: Iterator[tuple[int, str]], is_checked: bool = True) -> Iterator[Record]:
        """Parse the lines. If `is_checked`, a quotation mark that is left open is refused."""
        taken: list[tuple[int, str]] = []  # These are the lines of the record that is being parsed.

        def texts() -> Iterator[str]:
            for number, line in lines:
                taken.append((number, line))
                yield (
                    line.strip().replace("\t", " ") + "\n" if self._delimiter == " " else line.removesuffix("\n") + "\n"
                )

        dialect: dict[str, Any] = {"delimiter": self._delimiter, "skipinitialspace": True}
        try:
            for found in csv.reader(texts(), **dialect):
                if is_checked and any("\n" in cell for cell in found):  # A strict parser tells a stray mark from these.
                    next(csv.reader((line for _, line in taken), strict=True, **dialect))
                cells = [cell.strip() for cell in found]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield Record(taken[0][0], cells, len(found), taken[-1][1].endswith("\n"))
                taken.clear()
        except csv.Error as error:
            is_long = "limit" in str(error) and len(taken) == 1
            problem = (
                f"{error}. Correct that line" if is_long else "a quotation mark is not closed. Close it or remove it"
            )
            raise self.error(taken[0][0], problem) from None

    def _is_comment(self, line: str) -> bool:
        line = line.lstrip()
        if not line.startswith("#") or _SPREADSHEET_ERROR.match(line):
            return False
        return not self._has_marked_values or line.startswith("# ") or line.count(self._delimiter) < len(self.names) - 1

    def error(self, line: int, problem: str) -> Error:
        return Error(f"{self.path}: line {line}: {problem}.")

    def has_column(self, name: str) -> bool:
        return canonical(name) in map(canonical, self.names)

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

    def __iter__(self) -> Iterator[Record]:
        """Each row under the header, with a cell for each column. A repeat of the header has no cells."""
        width, header = len(self.names), [*map(canonical, self.names)]
        lines = (pair for pair in self._lines() if pair[0] > self._header_line and not self._is_comment(pair[1]))
        for record in self._records(lines):
            cells = record.cells
            ends_as_header = cells[-1].casefold() == self.names[-1].casefold()  # This quick test spares the full one.
            if self._header_line and ends_as_header and [*map(canonical, cells)] == header:
                yield record._replace(cells=[])
            elif len(cells) > width or record.written < width:
                problem = f"it has {len(cells)} cell(s) for {width} columns. Correct or remove the line"
                if len(cells) > width:
                    problem += ". With decimal commas, separate cells by semicolons"
                raise self.error(record.line, problem)
            else:
                yield record if len(cells) == width else record._replace(cells=cells + [""] * (width - len(cells)))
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
