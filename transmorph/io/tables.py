"""CSV parsing and formatting, tolerant of the dialects that spreadsheets export."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from transmorph.errors import InputError

NOT_UTF8_MESSAGE = "this is not UTF-8 text. Save it as UTF-8; in Excel, that is 'CSV UTF-8'."
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_NUMBER_PATTERN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e(-\d{1,3}|\+?0?\d{1,2}))?", re.IGNORECASE)
_COLUMN_WITH_UNIT = re.compile(r"([a-z])[\s_]*[(\[]\s*(.*?)\s*[)\]]")
_DITTO_MARK = re.compile(r"""-?\s*["'\u2018\u2019\u201c\u201d\u201e\u2033\u3003]{1,2}\s*-?""")


def read_text(path: Path) -> str:
    """Read a UTF-8 text file, with or without a byte-order mark.

    Args:
        path: the file.

    Returns:
        The text. Undecodable bytes, such as a name in a Windows code page, are kept as surrogates.
    """
    text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    if "\0" in text:
        raise InputError(NOT_UTF8_MESSAGE)
    return text


def encode_text(text: str) -> bytes:
    """Encode text as UTF-8, restoring the undecodable bytes that `read_text` kept.

    Args:
        text: may contain surrogate escapes.

    Returns:
        The file content.
    """
    return text.encode("utf-8", errors="surrogateescape")


def has_undecoded_bytes(text: str) -> bool:
    """Test whether text from `read_text` contains bytes that are not UTF-8.

    Args:
        text: the text to test.

    Returns:
        True if it has a surrogate escape.
    """
    return bool(re.search("[\udc80-\udcff]", text))


def encode_csv(text: str, force_bom: bool = False) -> bytes:
    """Encode CSV text, with a byte-order mark if Excel needs one to decode non-ASCII characters.

    Args:
        text: the CSV text.
        force_bom: always write the byte-order mark.

    Returns:
        The file content.
    """
    return codecs.BOM_UTF8 * (force_bom or not (text.isascii() or has_undecoded_bytes(text))) + encode_text(text)


def escape_formula(cell: str) -> str:
    """Prevent a spreadsheet from evaluating a cell as a formula.

    Args:
        cell: the cell's text.

    Returns:
        The text, with a leading apostrophe if it starts like a formula and is not a signed number.
    """
    is_formula = cell.startswith(_FORMULA_PREFIXES) and not _NUMBER_PATTERN.fullmatch(cell.rstrip())
    return f"'{cell}" if is_formula else cell


def format_csv_records(rows: list[dict[str, Any]]) -> str:
    """Format records as CSV.

    Args:
        rows: the values of each row by column name.

    Returns:
        CSV text whose header is the union of the rows' keys.
    """
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def format_csv_rows(rows: Iterable[Iterable[object]], delimiter: str = ",") -> str:
    """Format rows as CSV.

    Args:
        rows: the cells of each row, including any header.
        delimiter: the field separator.

    Returns:
        CSV text with LF line endings.
    """
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


@dataclass(frozen=True)
class CsvTable:
    """A parsed CSV file.

    Attributes:
        header: the column names, verbatim.
        rows: the non-empty rows by line number, padded to the length of `header`.
        delimiter: the field separator.
        header_line: the line number of the header.
        key_columns: the normalized column names by which the header was recognized.
    """

    header: list[str]
    rows: dict[int, list[str]]
    delimiter: str
    header_line: int
    key_columns: Sequence[str]

    @property
    def columns(self) -> list[str]:
        """The normalized column names."""
        return [_normalize_column(cell) for cell in self.header]

    def get_unit(self, column: str) -> str:
        """Return the unit in the header of a coordinate column.

        Args:
            column: a normalized column name.

        Returns:
            The unit in lower case, such as "mm" for 'X (mm)', or "" if there is none.
        """
        match = _COLUMN_WITH_UNIT.fullmatch(self.header[self.columns.index(column)].casefold().strip())
        return match[2] if match else ""

    def get_records(self, columns: Collection[str]) -> dict[int, dict[str, str]]:
        """Select columns from every row.

        Args:
            columns: normalized column names. Those that the table lacks are ignored.

        Returns:
            By line number, the stripped cells by column name.
        """
        names = self.columns
        for name in columns:
            if names.count(name) > 1:
                raise InputError(f"there are {names.count(name)} columns named '{name}'. Keep one.")
        records = {
            line_number: {name: cell.strip() for name, cell in zip(names, row, strict=True) if name in columns}
            for line_number, row in self.rows.items()
        }
        for line_number, record in records.items():
            for name, cell in record.items():
                if "\n" in cell or _DITTO_MARK.fullmatch(cell):
                    cause = "a line break" if "\n" in cell else "a ditto mark"
                    raise InputError(f"line {line_number} has {cause} under '{name}'. Write the value on one line.")
        return records


def read_table(
    path: Path, column_sets: Sequence[Sequence[str]], description: str, is_value: Callable[[str], object]
) -> CsvTable:
    """Read a CSV file, detecting the delimiter and skipping any title lines before the header.

    Args:
        path: the file.
        column_sets: alternative sets of normalized column names, the preferred one first. The header contains one.
        description: describes `column_sets` in the error message.
        is_value: tests whether a cell in one of those columns is data, which distinguishes a row from a title.

    Returns:
        The table below the first header row. Identical header rows are skipped.
    """

    def find_key_columns(row: list[str]) -> Sequence[str]:
        names = set(map(_normalize_column, row))
        return next((columns for columns in column_sets if names.issuperset(columns)), ())

    lines = io.StringIO(read_text(path)).readlines()
    for delimiter in ",;\t|":
        titles = {}
        # Not strict, because the delimiter may be wrong and titles are free text.
        for header_line, header in iter_csv_rows(lines, delimiter, strict=False):
            if key_columns := find_key_columns(header):
                break
            titles[header_line] = header
        else:
            continue
        key_indices = [list(map(_normalize_column, header)).index(name) for name in key_columns]
        for line, row in titles.items():
            if len(row) > max(key_indices) and all(is_value(row[index].strip()) for index in key_indices):
                raise InputError(f"line {line} has data above the header on line {header_line}. Move the header up.")
        rows = {}
        for line, row in iter_csv_rows(lines[header_line - 1 :], delimiter, header_line):
            _check_quoted_cells(line, row, delimiter, max(key_indices))
            if find_key_columns(row):
                if _get_header_signature(row) != _get_header_signature(header):
                    raise InputError(
                        f"line {line} is a second header, which differs from line {header_line}. "
                        "Give all rows the same columns, in the same order."
                    )
            elif "".join(row[len(header) :]).strip():
                raise InputError(
                    f"line {line} has {len(row)} cells, but the header has {len(header)}. "
                    f"Put quotes around a cell that contains {delimiter!r}."
                )
            elif "".join(row).strip():
                rows[line] = (row + [""] * len(header))[: len(header)]
        if not rows:
            raise InputError("there is a header, but no row below it. Add one.")
        return CsvTable(header, rows, delimiter, header_line, key_columns)
    raise InputError(f"no row names the columns {description}. Add such a header row.")


def iter_csv_rows(
    lines: Iterable[str], delimiter: str = ",", first_line: int = 1, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Parse CSV records.

    Args:
        lines: the lines of text.
        delimiter: the field separator.
        first_line: the line number of the first line.
        strict: reject a quote that is unclosed, or that closes before the end of its cell.

    Returns:
        An iterator of the line number on which each record starts, and its cells.
    """
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict), first_line
    try:
        for row in reader:
            yield line, row
            line = first_line + reader.line_num
    except csv.Error as error:
        raise _create_quote_error(line) from error


def _check_quoted_cells(line: int, row: list[str], delimiter: str, last_key_index: int) -> None:
    """Reject two stray quotes that enclose other cells or rows. That is valid CSV, so the strict parser accepts it."""
    boundaries = (delimiter, "\n")
    for index, cell in enumerate(row):
        is_ditto_pair = cell.lstrip(" ").startswith(boundaries) and cell.rstrip(" ").endswith(boundaries)
        encloses_row = "\n" in cell and cell.count(delimiter) >= max(index, last_key_index)
        if is_ditto_pair or encloses_row:
            raise _create_quote_error(line)


def _create_quote_error(line: int) -> InputError:
    return InputError(
        f'line {line} has a quote (") that does not close at the end of its cell. '
        "Close or remove it, and replace ditto marks with their values."
    )


def _get_header_signature(row: list[str]) -> list[str]:
    """Return the column names with their units, ignoring letter case, separators and trailing empty cells."""
    return ",".join(re.sub(r"[\s_-]+", "", cell.casefold()) for cell in row).rstrip(",").split(",")


def _normalize_column(cell: str) -> str:
    """Normalize a column name: 'Fixed Labels' becomes fixed_labels, and 'X (mm)' becomes x."""
    name = cell.casefold().strip()
    return match[1] if (match := _COLUMN_WITH_UNIT.fullmatch(name)) else re.sub(r"[\s_-]+", "_", name)


def is_number(cell: str) -> bool:
    """Test whether a cell is a decimal number.

    Args:
        cell: the stripped text, with a decimal point or a decimal comma.

    Returns:
        True if `parse_numbers` accepts it.
    """
    return bool(_NUMBER_PATTERN.fullmatch(cell.replace("\N{MINUS SIGN}", "-")))


def parse_numbers(rows: dict[int, list[str]]) -> np.ndarray:
    """Parse coordinates that use either decimal points or decimal commas.

    Args:
        rows: the cells by line number. All rows have the same length.

    Returns:
        A float64 array (rows, columns), or (0, 3) if there are no rows.
    """
    decimal_marks: set[str] = set()
    numbers = []
    for line_number, row in rows.items():
        for raw_cell in row:
            cell = raw_cell.strip().replace("\N{MINUS SIGN}", "-")
            if not is_number(cell):
                raise InputError(f"line {line_number} has '{raw_cell}' for a coordinate. Write a number, like -1204.5.")
            decimal_marks.update(set(cell) & set(".,"))
            if len(decimal_marks) > 1:
                raise InputError(
                    f"at '{raw_cell}' on line {line_number}, the numbers use both points and commas. "
                    "Use one decimal mark, and no thousands separator."
                )
            numbers.append(float(cell.replace(",", ".")))
    return np.reshape(numbers, (len(rows), -1)) if rows else np.empty((0, 3))
