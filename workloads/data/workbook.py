"""Streams the rows of an Excel workbook (.xlsx), from the one sheet that has the columns needed."""

import contextlib
import datetime
import functools
import itertools
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import openpyxl
from openpyxl.cell.read_only import ReadOnlyCell

from workloads.data import number_formats, tables
from workloads.data.faults import BadRow, Place, Record, quoted
from workloads.data.tables import HEADER_WITHIN, Lacks
from workloads.data.values import LONGEST_ROW, TOO_BIG, plain_name
from workloads.errors import InputError

MOST_UNPACKED = 500_000_000
"""In bytes."""
MOST_COMPRESSION = 100
"""How many times its own size a workbook may unpack to, if that is over _ALWAYS_UNPACKED bytes."""
MOST_ROWS = 1_048_576
"""Excel's own limit."""
_ALWAYS_UNPACKED = 5_000_000
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-Fa-f])_")


class _Table(NamedTuple):
    sheet: Any
    header_row: int
    header: list[str]


def records(file: IO[bytes], name: str, lacks: Lacks) -> Iterator[Record]:
    """Yields the rows of a workbook.

    Args:
        file: A zip archive.
        name: What messages call the file.
        lacks: Recognises the header.

    Raises:
        InputError: The file is no workbook, is damaged or is over a limit, or not exactly one sheet has the columns.
    """
    try:
        _check_archive(file, name)
        sheet, number, header = _table(_open(file, formulas=False), name, lacks)
        formulas = functools.cache(lambda: _rows(_open(file, formulas=True)[sheet.title], name))
        cells = _cells(((at, row) for at, row in _rows(sheet, name) if at.number > number), formulas)
        yield from tables.records(Place(name, number, "row"), header, cells, "name the column")
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise InputError(f"{name} is a damaged or unfinished workbook ({quoted(error)}). Save it again.") from error


def _check_archive(file: IO[bytes], name: str) -> None:
    """Checks the sizes that the archive declares. zipfile never unpacks more than those."""
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
    if not any(member.filename.startswith("xl/") and member.filename.endswith("workbook.xml") for member in members):
        raise InputError(
            f"{name} is a zip archive, and no .xlsx workbook. Unpack it, or save the sheet as .xlsx or CSV."
        )
    unpacked = sum(member.file_size for member in members)
    if unpacked > MOST_UNPACKED:
        limit = f"{MOST_UNPACKED // 10**6} MB"
    elif unpacked > max(_ALWAYS_UNPACKED, MOST_COMPRESSION * file.seek(0, 2)):
        limit = f"{MOST_COMPRESSION} times its size"
    else:
        return
    raise InputError(f"{name} unpacks to over {limit}, which is the limit for a workbook. Save the sheet as CSV.")


def _open(file: IO[bytes], formulas: bool) -> Any:
    with _quietly():
        return openpyxl.load_workbook(file, read_only=True, data_only=not formulas, keep_links=False)


def _quietly() -> contextlib.AbstractContextManager[Any]:
    """Silences openpyxl's warnings, which are about styles and other things that it could not write back."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)


def _table(book: Any, name: str, lacks: Lacks) -> _Table:
    found: list[_Table] = []
    likeliest: list[str] = []
    for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
        candidates = []
        for place, row in itertools.islice(_rows(sheet, name), HEADER_WITHIN):
            cells = [_text(cell) for cell in row]
            columns = [plain_name(cell) for cell in cells if cell.strip()]
            likeliest = max(likeliest, columns, key=len)
            if columns and not lacks(columns):
                # A title may happen to be a column's name, as "Conversations" is.
                candidates.append((len(columns) == 1, place.number, cells))
        if candidates:
            found.append(_Table(sheet, *min(candidates)[1:]))
    if len(found) > 1:
        sheets = ", ".join(quoted(table.sheet.title) for table in found[:20])
        raise InputError(
            f"{name} has rows in several sheets: {sheets}. Hide all but one, or save each as its own file."
        )
    if not found:
        raise InputError(f"{name}: {lacks(likeliest)}" if likeliest else f"{name} has no rows")
    return found[0]


def _rows(sheet: Any, name: str) -> Iterator[tuple[Place, Any]]:
    """Yields the rows that have cells."""
    sheet.reset_dimensions()  # many programs write wrong ones, which would cut rows off
    rows = enumerate(itertools.islice(sheet.iter_rows(), MOST_ROWS + 1), 1)
    filled = ((number, row) for number, row in rows if row or number > MOST_ROWS)
    while True:
        with _quietly():
            number, row = next(filled, (0, ()))
        if not number:
            return
        if number > MOST_ROWS:
            raise InputError(f"{name} has over {MOST_ROWS:,} rows, which is the limit for a workbook. Save it as CSV.")
        place = Place(name, number, "row")
        if sum(len(cell.value) for cell in row if isinstance(cell.value, str)) > LONGEST_ROW:
            raise InputError(f"{place}: {TOO_BIG}")
        yield place, row


def _cells(
    rows: Iterator[tuple[Place, Any]], formulas: Callable[[], Iterator[tuple[Place, Any]]]
) -> Iterator[tuple[Place, list[str] | BadRow]]:
    """Yields each row's cells as text. `formulas` gives a second reading of the sheet, which shows its formulas."""
    for place, row in rows:
        problems = [f"cell {cell.coordinate} holds {cell.value}; correct it" for cell in row if cell.data_type == "e"]
        problems += [
            f"cell {cell.coordinate} has the number format {quoted(cell.number_format)}, which cannot be read; "
            "format it as General, or save the sheet as CSV"
            for cell in row
            if type(cell.value) in (int, float) and number_formats.shown(cell.value, cell.number_format) is None
        ]
        # A formula that was never calculated looks like an empty cell.
        if empty := [c for c in row if isinstance(c, ReadOnlyCell) and c.value is None and c.data_type == "n"]:
            written = next(other for at, other in formulas() if at == place)
            problems += [
                f"cell {cell.coordinate} has a formula with no result; open the workbook in Excel and save it"
                for cell in empty
                if written[cell.column - 1].data_type == "f"
            ]
        yield place, BadRow(problems[0]) if problems else [_text(cell) for cell in row]


def _text(cell: Any) -> str:
    """Returns a cell's value as text. Dates are written as in ISO 8601."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return re.sub(r"\r\n?", "\n", _ESCAPED_CONTROL.sub(lambda code: chr(int(code[1], 16)), value))
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return number_formats.shown(value, cell.number_format) or ""
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)
