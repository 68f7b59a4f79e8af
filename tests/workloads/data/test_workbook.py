import datetime
import zipfile

import openpyxl
import pytest

from tests.workloads.data.rows import assistant, chat, numbered, read, refusal, save, user

HEADER = ["Prompt", "Completion"]
PLAIN = chat(user("q"), assistant("a"))


def workbook(path, *sheets, change=lambda book: None):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet(f"sheet{number}")
        for row in rows:
            sheet.append(row)
    change(book)
    book.save(path)
    return path


def test_the_sheet_with_the_columns_is_read_below_its_title(tmp_path):
    rows = [["Conversations"], [], [None, *HEADER, "note"], [None, "q", "a"], [], [None, "two\r\nlines", "007"]]
    path = workbook(tmp_path / "rows.xlsx", [["Read me"]], rows)
    assert read(path) == [PLAIN, chat(user("two\nlines"), assistant("007"))]


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (7, "General", "7"),
        (0.1 + 0.2, "General", "0.3"),
        (7, "000", "007"),
        (1.1, "0.00", "1.10"),
        (0.5, "0%", "50%"),
        (-7, "000", "-007"),
        (2.5, "0", "3"),
        (1e-7, "General", "1e-07"),
        (1234567.5, '"$"#,##0.00', "$1,234,567.50"),
        (-5, '"$"#,##0.00', "-$5.00"),
        (-1200, r"#,##0_);[Red]\(#,##0\)", "(1,200)"),
        (19.9, r"#,##0.00\ [$€-407]", "19.90 €"),
        (1200, r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)', "$1,200.00"),
        (0, r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)', "$-"),
        (-1200, openpyxl.styles.numbers.BUILTIN_FORMATS[44], "$(1,200.00)"),
        (21391234, r"00000\-0000", "02139-1234"),
        (12.5, '0.0#" kg"', "12.5 kg"),
        (3, 'General" kg"', "3 kg"),
        (2_500_000, '0.0,,"M"', "2.5M"),
        (1500, "0.00E+00", "1500"),
        (0.75, "# ?/?", "0.75"),
        (True, "General", "TRUE"),
        (datetime.datetime(2024, 2, 1), "dd/mm/yyyy", "2024-02-01"),
        ("a_x000D_\nb", "General", "a\nb"),
    ],
)
def test_a_cell_is_read_as_it_was_typed(tmp_path, value, number_format, text):
    def change(book):
        book["sheet0"]["B2"].number_format = number_format

    path = workbook(tmp_path / "rows.xlsx", [HEADER, ["q", value]], change=change)
    assert read(path) == [chat(user("q"), assistant(text))]


def test_a_number_whose_format_cannot_be_read_is_a_bad_row(tmp_path):
    def change(book):
        book["sheet0"]["B2"].number_format = "[<=9999999]###-####;(###) ###-####"

    message = refusal(workbook(tmp_path / "rows.xlsx", [HEADER, ["q", 5551234]], change=change))
    assert "cell B2 has the number format" in message and "save the sheet as CSV" in message


def test_errors_and_formulas_with_no_result_are_bad_rows(tmp_path):
    rows = [["instruction", "input", "output"], ["q", "=A2", "a"], ["q", None, "#N/A"], ["q", "=A4", "a"]]
    message = refusal(workbook(tmp_path / "rows.xlsx", rows))
    assert all(f"row {cell[1]}: cell {cell} " in message for cell in ("B2", "C3", "B4"))


def test_two_sheets_with_rows_are_refused_unless_one_is_hidden(tmp_path):
    def hide(book):
        book["sheet1"].sheet_state = "hidden"

    sheets = [HEADER, ["q", "a"]], [HEADER, ["old", "old"]]
    assert '"sheet0", "sheet1"' in refusal(workbook(tmp_path / "rows.xlsx", *sheets))
    assert read(workbook(tmp_path / "rows.xlsx", *sheets, change=hide)) == [PLAIN]


def test_unknown_columns_are_named(tmp_path):
    assert '"mr", "ref"' in refusal(workbook(tmp_path / "rows.xlsx", [["Title"], ["mr", "ref"], ["a", "b"]]))


def test_another_zip_archive_is_not_taken_for_a_workbook(tmp_path):
    with zipfile.ZipFile(tmp_path / "rows.zip", "w") as archive:
        archive.writestr("rows.csv", "prompt,completion\nq,a\n")
    assert "Unpack it" in refusal(tmp_path / "rows.zip")


def test_a_folders_workbook_is_used_unless_its_export_is_beside_it(tmp_path):
    workbook(tmp_path / "train.xlsx", [HEADER, ["q", "a"]])
    save(tmp_path / "~$train.xlsx", "Excel's lock file")
    assert read(tmp_path) == [PLAIN]
    save(tmp_path / "train.jsonl", numbered(3))
    assert len(read(tmp_path)) == 3
