"""Files that are small on disk and huge in memory are refused before they expand."""

import gzip
import json
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import harness
from skylift import DataConfig, SkyliftError
from skylift.data import spans
from skylift.data.readers import arrow_sizes, columnar, read_rows
from skylift.data.readers.row import MAX_BLANK_BYTES, MAX_CONTAINERS, TOO_LARGE, TOO_MANY


def read(path, **options):
    return list(read_rows(path, DataConfig(**options)))


@pytest.mark.parametrize("blank", [b"\n", b" \t\r\n"])
@pytest.mark.parametrize(
    ("name", "opening"), [("a.jsonl", '{"text": "é"}\n'), ("a.json", "[\n"), ("a.csv", "text\né\n"), ("a.txt", "é")]
)
def test_a_flood_of_blank_lines_is_refused(tmp_path, name, opening, blank):
    flood = opening.encode() + blank * (2 * MAX_BLANK_BYTES // len(blank))
    (tmp_path / f"{name}.zst").write_bytes(pa.compress(flood, "zstd", asbytes=True))
    with pytest.raises(SkyliftError, match=rf"{name}\.zst: .*blank lines"):
        read(tmp_path / f"{name}.zst")


def test_a_long_repetitive_document_is_no_flood(tmp_path):
    document = "        indented words\n\n\n" * (MAX_BLANK_BYTES // 10)
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(document.encode(), 1))
    assert "".join(row.value.text for row in read(tmp_path / "a.txt.gz")) == document


def test_a_huge_chat_is_refused_and_a_document_as_long_is_read(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(spans, "MAX_CHAT_BYTES", 3000)
    words = "河 " * 1000  # within the limit in characters, and past it in bytes
    (tmp_path / "chat.jsonl").write_text(json.dumps({"prompt": "a", "completion": words}))
    with pytest.raises(SkyliftError, match="line 1: the chat is longer than the limit"):
        harness.epoch(llama, tmp_path / "chat.jsonl")
    (tmp_path / "text.jsonl").write_text(json.dumps({"text": words}))
    assert harness.epoch(llama, tmp_path / "text.jsonl")


@pytest.mark.parametrize("form", ["flat.parquet", "nested.parquet", "nested.feather"])
def test_a_value_that_is_stored_once_is_not_expanded_for_every_use(tmp_path, monkeypatch, form):
    monkeypatch.setattr(columnar, "MAX_ROW_SIZE", 2**19)
    monkeypatch.setattr(columnar, "_BATCH_BYTES", 2**20)
    column = pa.DictionaryArray.from_arrays(pa.array([0] + [1] * 200, pa.int32()), ["short", "x" * 2**20])
    if "nested" in form:
        column = pa.ListArray.from_arrays([0, 1, 201], pa.StructArray.from_arrays([column], ["content"]))
    table, path = pa.table({"text": column}), tmp_path / form
    if form.endswith("parquet"):
        pq.write_table(table, path, store_schema=False, dictionary_pagesize_limit=2**30)
    else:
        pyarrow.feather.write_feather(table, path)
    before, rows = pa.total_allocated_bytes(), []
    for row in read_rows(path, DataConfig()):
        rows.append(row)
        assert pa.total_allocated_bytes() - before < 2**24
    assert rows[0].value["text"] in ("short", [{"content": "short"}])
    assert [row.problem for row in rows[1:]] == [TOO_LARGE] * (len(table) - 1)


def test_brackets_count_towards_the_limit_only_outside_strings(tmp_path):
    rows = [{"text": "a", "grid": [[]] * MAX_CONTAINERS}, {"path": "C:\\", "text": '"' + "{[" * MAX_CONTAINERS}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert [row.problem or row.value for row in read(tmp_path / "a.jsonl")] == [TOO_MANY, rows[1]]


def test_a_chat_of_too_many_turns_is_refused(llama, tmp_path):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}] * 10_001
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": turns}))
    with pytest.raises(SkyliftError, match="line 1: 'messages' has 20,002 turns, past the limit"):
        harness.epoch(llama, tmp_path / "a.jsonl")


def test_the_sizes_of_arrow_rows_are_those_of_their_texts():
    rows = [["ab", "cde"], None, [], ["f" * 40, None], ["gh"]]
    for kind in (pa.string(), pa.large_string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())):
        sizes = arrow_sizes.row_sizes(pa.array(rows, pa.list_(kind))[1:])
        assert sizes.tolist() == [sum(1 + len(text or "") for text in row or ()) for row in rows[1:]]


def test_a_part_that_expands_too_far_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(columnar, "_MAX_CHUNK", 2**20)
    pq.write_table(pa.table({"text": ["x" * 2**21]}), tmp_path / "a.parquet", compression="zstd")
    with pytest.raises(SkyliftError, match="column 'text' from row 1: it expands past the limit"):
        read(tmp_path / "a.parquet")
    openpyxl.Workbook().save(tmp_path / "a.xlsx")
    with zipfile.ZipFile(tmp_path / "a.xlsx", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", b" " * (33 * 2**20))
    with pytest.raises(SkyliftError, match="expands past the limit"):
        read(tmp_path / "a.xlsx")
