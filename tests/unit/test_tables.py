"""Headers, quotes and workbooks."""

import csv
import datetime
import io
import zipfile

import openpyxl
import pytest

from skylift import DataConfig, SkyliftError
from skylift.data.readers import read_rows
from skylift.evals import records

PAIRS = [("Name a river.", "The Rhône"), ("Two lines?", "one\ntwo"), ("Quote it", 'She said "no".')]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]


def read(path, content=None):
    if content is not None:
        path.write_text(content, encoding="utf-8")
    return list(read_rows(path, DataConfig()))


def notes(rows):
    return " ".join(sorted({note for row in rows for note in row.notes}))


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("names", [["text"], ["key", "text"], ["text", "year"]], ids="-".join)
@pytest.mark.parametrize(
    "cell",
    [
        "Columns:\nprompt,completion\nx,y",
        "Columns:\ninstruction;output\nx;y\n",
        "| a | b |\n| Chosen | Rejected |\n| 1 | 2 |",
        "long\nprompt\tresponse\n" + "x\ty\n" * 90,
    ],
    ids=range(4),
)
def test_a_line_inside_a_quoted_cell_is_never_the_header(tmp_path, delimiter, names, cell):
    rows = [dict.fromkeys(names, "7") | {"text": text} for text in ("before", cell, "after")]
    file = io.StringIO()
    writer = csv.DictWriter(file, names, delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    assert [row.value for row in read(tmp_path / "a.csv", file.getvalue())] == rows


def test_a_document_that_names_columns_is_not_the_header(tmp_path):
    texts = ["first", "Question | Answer", "third", "fourth"]
    assert [row.value["text"] for row in read(tmp_path / "a.csv", "\n".join(["text", *texts]))] == texts
    with pytest.raises(SkyliftError, match="no header names a known column"):
        read(tmp_path / "a.csv", 'key,body\n1,"see\nprompt,completion\nx,y"\n')


@pytest.mark.parametrize("title", ["Contents\n\n", "Context\n", "Query,all of May\n\n"])
def test_a_title_may_be_a_known_name(tmp_path, title):
    assert [row.value for row in read(tmp_path / "a.csv", f"{title}key,text\n1,a\n")] == [{"key": "1", "text": "a"}]


def test_a_code_fence_around_a_table_is_no_row(tmp_path):
    rows = read(tmp_path / "a.csv", '```csv\ntext\n"code:\n```\n\nx = 1\n```\n"\nlast\n```\n\n')
    assert [row.value["text"] for row in rows] == ["code:\n```\n\nx = 1\n```\n", "last"]


def test_a_title_and_cells_with_no_name_are_named_as_unused(tmp_path):
    rows = read(tmp_path / "a.csv", '"Spring export\n\n,prompt,completion\n0,a,b\n,c,d\n')
    assert [row.value for row in rows] == [{"prompt": "a", "completion": "b"}, {"prompt": "c", "completion": "d"}]
    assert "taken from line 3" in notes(rows[1:])
    assert ["column 1 has no name" in notes([row]) for row in rows] == [True, False]
    assert not notes(read(tmp_path / "a.csv", "sep=;\nprompt;completion\na;b\n"))


@pytest.mark.parametrize(
    "answers",
    [['"Hello," he said.', "plain"], ['"never closed', "plain", "last"], ['"opened', "plain", 'a 3" nail', '"x" y']],
    ids=range(3),
)
def test_a_tsv_without_quoting_keeps_its_quotes_and_rows(tmp_path, answers):
    content = "prompt\tcompletion\n" + "".join(f"q{index}\t{answer}\n" for index, answer in enumerate(answers))
    rows = read(tmp_path / "a.tsv", content)
    assert [row.value for row in rows] == list(
        csv.DictReader(io.StringIO(content), delimiter="\t", quoting=csv.QUOTE_NONE)
    )
    assert [row.place.rpartition(" ")[2] for row in rows] == [str(index + 2) for index in range(len(answers))]
    assert "split at its tabs" in notes(rows)


@pytest.mark.parametrize("delimiter", "\t,")
def test_two_stray_quotes_that_join_rows_give_a_warning(tmp_path, delimiter):
    joined = 'prompt|completion\na|b\nc|"Stop\nd|e\nf|a nail of 3"\n'.replace("|", delimiter)
    assert "look like a row, first at a.tsv, line 3" in notes(read(tmp_path / "a.tsv", joined))
    prose = 'prompt|completion\na|"Dear Ann\nWell, no\n\tindented"\n'.replace("|", delimiter)
    assert not notes(read(tmp_path / "a.tsv", prose))


def test_a_bad_row_says_how_many_lines_it_takes_with_it(tmp_path):
    (row,) = read(tmp_path / "a.csv", 'prompt,completion\na,"b\nc,d\ne,f\n')
    assert row.place.endswith("line 2")
    assert "runs to line 4" in row.problem


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "old" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def rewritten(path, old, new):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in data for data in parts.values())
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in parts.items():
            archive.writestr(name, data.replace(old, new))
    return path


def test_a_workbook_gives_the_rows_of_its_tables_and_names_its_other_sheets(tmp_path):
    header = ["Prompt ", "Completion"]
    offset = [["Support questions"], [], [None, *header], [None, *PAIRS[0]], [], [None, *PAIRS[1]]]
    rows = read(
        workbook(
            tmp_path / "a.xlsx",
            about=[["Made in May"]],
            glossary=[["Text"], ["what is asked"]],
            train=offset,
            more=[header[::-1], PAIRS[2][::-1]],
            Test=[header, ["held", "out"]],
            old=[header, ["out of", "date"]],
            blank=[],
        )
    )
    assert [row.value for row in rows] == ROWS
    assert rows[1].place.endswith("a.xlsx, sheet 'train', row 6")
    assert all(f"{title!r} is left out" in notes(rows) for title in ("about", "glossary", "Test", "old"))
    assert "blank" not in notes(rows)


def test_a_workbooks_cells_read_as_they_are_shown(tmp_path):
    shown = {
        "42": (42, "General"),
        "0.3": (0.1 + 0.2, "General"),
        "12.5%": (0.125, "0.0%"),
        "007": (7, "000"),
        "2024-03-09": (datetime.date(2024, 3, 9), "d/m/yy"),
        "True": (True, "General"),
        "a\nb": ("a_x000D_\nb", "General"),
    }
    book = openpyxl.Workbook()
    book.active.append(["text"])
    for number, (value, form) in enumerate(shown.values(), 2):
        book.active.cell(number, 1, value).number_format = form
    book.save(tmp_path / "a.xlsx")
    rewritten(tmp_path / "a.xlsx", b'ref="A1:A8"', b'ref="A1:A2"')  # a size that is recorded too small
    assert [row.value["text"] for row in read(tmp_path / "a.xlsx")] == list(shown)


def test_a_formula_gives_its_result_or_a_bad_row(tmp_path):
    table = [["prompt", "completion"], ["a", "=1+1"], ["b", "=2+2"], ["c", "#N/A"], ["d", None]]
    path = workbook(tmp_path / "a.xlsx", sheet=table)
    empty = b"<v />" if b"<v />" in zipfile.ZipFile(path).read("xl/worksheets/sheet1.xml") else b"<v></v>"
    rows = read(rewritten(path, b"<f>1+1</f>" + empty, b"<f>1+1</f><v>2</v>"))
    assert [rows[0].value["completion"], rows[3].value["completion"]] == ["2", ""]
    assert "B3 is a formula that was never calculated" in rows[1].problem
    assert "B4 holds the error #N/A" in rows[2].problem


def test_a_workbook_that_cannot_be_read_says_what_to_do(tmp_path):
    with pytest.raises(SkyliftError, match=r"no sheet has a table.*--data\.columns"):
        read(workbook(tmp_path / "a.xlsx", sheet=[["q", "r"], [1, 2]]))
    whole = workbook(tmp_path / "a.xlsx", sheet=[["prompt", "completion"], *PAIRS]).read_bytes()
    with pytest.raises(SkyliftError, match=r"a\.xlsx is damaged.*as CSV"):
        read(rewritten(tmp_path / "a.xlsx", b'<row r="4"', b'<row r="4'))
    for damaged in (b"", whole[:-40], b"prompt,completion\na,b\n", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(600)):
        (tmp_path / "a.xlsx").write_bytes(damaged)
        with pytest.raises(SkyliftError, match=r"a\.xlsx is damaged.*as CSV"):
            read(tmp_path / "a.xlsx")


def test_a_benchmark_is_read_from_a_workbook_with_the_same_warnings(tmp_path, capsys):
    path = workbook(tmp_path / "a.xlsx", notes=[["by Ann"]], sheet=[["question", "answer"], ["1 + 1?", 2], ["0?", 0]])
    found = records.read(path, DataConfig(), ("question", "answer"))
    assert [record.text("answer") for record in found] == ["2", "0"]
    assert capsys.readouterr().err.count("'notes' is left out") == 1
