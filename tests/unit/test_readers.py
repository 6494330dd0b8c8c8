"""Containers, encodings and bad rows."""

import csv
import gzip
import io
import json
import pickle
import random
import sys
import tarfile
import tempfile
import types
import zipfile
from importlib.machinery import ModuleSpec
from pathlib import Path

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import harness
import tiny
from skylift import DataConfig, SkyliftError
from skylift.data.readers import plain, read_rows
from skylift.data.readers.row import MAX_ROW_SIZE

ROWS = [
    {"prompt": "请用一句话介绍北京。", "completion": "北京是中国的首都，也是一座历史悠久的城市。"},
    {"prompt": 'Say "a, b; c"', "completion": "a, b; c\n\nand a second line"},
    {"prompt": "007", "completion": "1.50"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
JSON = json.dumps(ROWS, ensure_ascii=False, indent=2)


def table(rows=ROWS, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, ["prompt", "completion"], delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def arrow(write):
    sink = pa.BufferOutputStream()
    write(pa.Table.from_pylist(ROWS), sink)
    return sink.getvalue().to_pybytes()


def stream(rows, sink):
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_table(rows)


FORMS = {
    "a.json": JSON.encode(),
    "one-line.json": json.dumps(ROWS).encode(),
    "lines.json": JSONL.encode(),
    "array.jsonl": JSON.encode(),
    "wrapped.json": json.dumps({"data": ROWS}, indent=1).encode(),
    "spread.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "blank-lines.jsonl": ("\n" + JSONL.replace("}\n", "}\n \n")).encode(),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "a.json.zst": pa.compress(JSON.encode(), "zstd", asbytes=True),
    "a.tsv": table(delimiter="\t").encode(),
    "semicolons.CSV": table(delimiter=";").encode(),
    "title.csv": ("Prompt\nExported, 3 rows\n\n" + table() + ",\n\n").encode(),
    "a.parquet": arrow(pyarrow.parquet.write_table),
    "a.arrow": arrow(pyarrow.feather.write_feather),
    "stream.arrow": arrow(stream),
} | {
    f"{encoding}.{ending}": text.replace("\n", "\r\n").encode(encoding)
    for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "gbk")
    for ending, text in (("json", JSON), ("jsonl", JSONL), ("csv", table()))
}


def read(name, data, **options):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(data)
        return list(read_rows(Path(folder, name), DataConfig(**options)))


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows(name):
    assert [row.value for row in read(name, FORMS[name])] == ROWS


@pytest.mark.parametrize("words", ["你好", "识别", "什么", "写一篇", "提供三个", "计算圆的面积"])
def test_a_few_words_of_gbk_are_not_taken_for_big5_or_damaged_utf8(words):
    rows = [{"prompt": words, "completion": "好的"}]
    assert [row.value for row in read("a.csv", table(rows).encode("gbk"))] == rows


def test_a_western_windows_file_is_not_taken_for_chinese():
    rows = [{"prompt": "Où est le café de l'hôtel?", "completion": "Près de l'entrée, à côté du théâtre."}]
    assert [row.value for row in read("a.csv", table(rows).encode("cp1252"))] == rows


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("請用一句話介紹臺北，並說明這座城市的歷史。", "big5"),
        ("東京は日本の首都で、長い歴史があります。", "cp932"),
        ("12,50 €", "cp1252"),
        ("北京是中国的首都。" * 9000, "gbk"),  # the sample that chardet sees ends inside a character
        ("ASCII first. " * 90_000 + "北京是中国的首都。", "gbk"),
        ("plain ASCII ~{ +AGE-", "utf-16-be"),
        ("plain ASCII ~{ +AGE-", "utf-8"),
    ],
    ids=range(7),
)
def test_an_encoding_is_detected(text, encoding):
    assert "".join(row.value.text for row in read("a.txt", ("a" + text).encode(encoding))) == "a" + text


SENTENCES = {
    "euc-kr": "서울은 한국에서 가장 큰 도시입니다.",
    "shift_jis": "京都には古いお寺がたくさんあります。",
    "euc-jp": "大阪は西日本でいちばん大きな都市です。",
    "gbk": "长江是中国最长的河流。",
    "cp1251": "Волга впадает в Каспийское море.",
    "koi8-r": "Волга впадает в Каспийское море.",
    "cp1250": "Wisła jest najdłuższą rzeką w Polsce.",
    "cp1252": "Die größte Brücke führt über den Fluss.",
    "cp1253": "Η θάλασσα είναι ήρεμη σήμερα.",
    "cp1256": "النيل هو أطول نهر في العالم",
}


@pytest.mark.parametrize("encoding", SENTENCES)
@pytest.mark.parametrize(("english", "repeats"), [(0, 1), (0, 30), (200, 1)], ids=["once", "repeated", "among English"])
def test_the_encodings_of_windows_are_detected(encoding, english, repeats):
    rows = [
        {"prompt": f"Where does river {number} go?", "completion": "It goes to the sea."} for number in range(english)
    ]
    rows[english // 2 : english // 2] = [{"prompt": "Translate", "completion": SENTENCES[encoding]}] * repeats
    assert [row.value for row in read("a.csv", table(rows).encode(encoding))] == rows


def test_an_encoding_that_is_not_detected_must_be_named():
    text = "Москва является столицей России и крупнейшим городом страны."
    with pytest.raises(SkyliftError, match=r"--data\.encoding"):
        read("a.txt", text.encode("cp866"))
    (row,) = read("a.txt", text.encode("cp866"), encoding="cp866")
    assert (row.value.text, row.notes) == (text, ())


def test_the_detected_encoding_is_printed_when_the_tokens_are_cached_too(llama, tmp_path, capsys):
    (tmp_path / "a.csv").write_text(table([{"prompt": "Hi", "completion": SENTENCES["cp1251"]}]), encoding="cp1251")
    for is_cached in (False, True):
        harness.epoch(llama, tmp_path / "a.csv")
        printed = capsys.readouterr().err
        assert ("read as cp1251" in printed, "Tokenising" not in printed) == (True, is_cached)


def archive(kind):
    file = io.BytesIO()
    if kind == "tar":
        with tarfile.open(fileobj=file, mode="w") as tar:
            entry = tarfile.TarInfo("rows.jsonl")
            entry.size = len(JSONL.encode() * 99)
            tar.addfile(entry, io.BytesIO(JSONL.encode() * 99))
    else:
        with zipfile.ZipFile(file, "w", kind) as zipped:
            zipped.writestr(zipfile.ZipInfo("rows.txt"), "Only plain words. " * 999, kind)
    return file.getvalue()


BINARY = {
    "zip": archive(zipfile.ZIP_DEFLATED),
    "stored zip": archive(zipfile.ZIP_STORED),
    "tar": archive("tar"),
    "gzip": gzip.compress(JSONL.encode(), mtime=0),
    "zstd": FORMS["a.json.zst"],
    "parquet": FORMS["a.parquet"],
    "pickle": pickle.dumps(["Only plain words. " * 999, "and more"]),
    "pdf": b"%PDF-1.4\n1 0 obj\n<< /Type /Catalog >>\nendobj\n",
    "noise": random.Random(0).randbytes(5000),
}


@pytest.mark.parametrize("encoding", [None, "latin-1"])
@pytest.mark.parametrize("kind", BINARY)
def test_a_binary_file_is_never_read_as_text(kind, encoding):
    for name in ("a.txt", "a.csv", "a.jsonl"):
        with pytest.raises(SkyliftError, match="is a binary file"):
            read(name, BINARY[kind], encoding=encoding)


@pytest.mark.parametrize(
    "text", ["ID3 builds trees.", "PK and GIF89a", "a \x1b[31mred\x1b[0m é", "a padded value\0 is text"]
)
def test_text_is_not_taken_for_a_binary_file(text):
    assert read("a.txt", text.encode())[0].value.text == text


def test_utf8_with_a_damaged_byte_names_its_line():
    with pytest.raises(SkyliftError, match="line 3: the text has bytes"):
        read("a.txt", "北京是中国的首都。\n第二行\n".encode() + b"third \xe9 line\n")


texts = st.text(st.characters(exclude_categories=["Cs", "Cc"], include_characters='\n\t",;\\'), min_size=1).filter(
    str.strip
)
rows = st.lists(st.fixed_dictionaries({"prompt": texts, "completion": texts}), min_size=1, max_size=5)


@given(rows, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.sampled_from(",;\t"), st.sampled_from([None, 2]))
def test_any_text_survives_json_and_csv(rows, encoding, delimiter, indent):
    lines = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    forms = {"a.jsonl": lines, "a.json": json.dumps(rows, indent=indent), "a.csv": table(rows, delimiter)}
    for name, text in forms.items():
        assert [row.value for row in read(name, text.encode(encoding))] == rows


@given(st.sampled_from(sorted(FORMS)), st.data())
def test_a_damaged_file_gives_rows_or_a_message(name, data):
    start = data.draw(st.integers(0, len(FORMS[name])))
    damaged = (
        FORMS[name][:start] + data.draw(st.binary(max_size=4)) + FORMS[name][start + data.draw(st.integers(0, 400)) :]
    )
    try:
        assert all(name in row.place for row in read(name, damaged))
    except SkyliftError as error:
        assert name in str(error)


def test_a_json_array_larger_than_the_read_buffer_keeps_its_rows_and_lines():
    many = [{"text": "é" * (index % 997), "n": index} for index in range(4000)]
    found = read("a.json", json.dumps(many, indent=1).encode())
    assert [row.value for row in found] == many
    assert found[-1].place.endswith(f"line {2 + 4 * 3999}")


@given(st.lists(st.sampled_from(["word ", "中文。", "\n", "\n\n", "x" * 70]), max_size=300))
def test_passages_join_up_to_the_documents(pieces):
    text = "".join(pieces).strip()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plain, "PASSAGE_SIZE", 16)
        for unit, expected in (("file", [text]), ("line", text.split("\n"))):
            documents = [""]
            for row in read("a.txt", text.encode(), documents=unit):
                documents[-1] += row.value.text
                documents += [""] * row.value.last
            assert documents[:-1] == [document for document in expected if document.strip()]


def test_paragraphs_as_documents():
    found = read("a.txt", b"one\r\ntwo\r\n \r\n\r\nthree\r\n", documents="paragraph")
    assert [(row.value.text, row.place[-6:]) for row in found] == [("one\ntwo", "line 1"), ("three", "line 5")]


GOOD = '{"prompt": "é", "completion": "ü"}\n'


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ('{"prompt": "a", "completion": "b"', "not valid JSON"),
        ('{"prompt": "a", "reply": "b"}', "--data.columns"),
        ('{"prompt": "a", "completion": {"a": 1}}', "role"),
        ('{"messages": [{"role": "robot", "content": "b"}]}', "'robot'"),
        ('{"prompt": "a", "completion": "\\ud83d"}', "encoding"),
        ('{"prompt": "a", "completion": "\udcff"}', "encoding"),
        ('{"text": "a"}', "holds plain text"),
        ("// checked in May", "has no comment"),
        ("[1, 2]", "Make it an object"),
        ('{"text": ' + "[" * 70 + "]" * 70 + "}", "limit of 64 levels"),
        ('{"text": ' + "[" * 100_000, "limit of 64 levels"),
        ("too large", "longer than the limit"),
    ],
    ids=lambda value: value[:30].encode(errors="replace").decode(),
)
def test_a_bad_row_is_reported_by_line_or_skipped(llama, tmp_path, capsys, bad, message):
    bad = json.dumps({"text": "a" * MAX_ROW_SIZE}) if bad == "too large" else bad
    data = tmp_path / "rows.jsonl"
    data.write_bytes((GOOD * 2 + bad + "\n" + GOOD).encode(errors="surrogateescape"))
    with pytest.raises(SkyliftError, match=r"rows\.jsonl, line 3: ") as caught:
        harness.train(llama, data, tmp_path / "out")
    assert message in str(caught.value)
    assert not (tmp_path / "out").exists()
    assert len(harness.epoch(llama, data, data__on_error="skip")) == 3
    assert "1 bad and skipped" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.json", JSON.replace('"007",', '"007"').encode(), "line 12: not valid JSON"),
        ("a.json", JSON[:-2].encode(), "cut off"),
        ("a.csv", (table() + "one, two,three\n").encode(), "line 7: the row has 3 cells"),
        ("a.csv", (table() + 'one,"two\n').encode(), "line 7: its quotes do not match"),
        ("a.csv", b"q,a\n1,2\n", "--data.columns"),
        ("a.csv", b"prompt,Prompt,completion\n1,2,3\n", "two columns"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-20], "cannot be read"),
        ("a.parquet", FORMS["a.parquet"][:-20], "cannot be read"),
        ("a.jsonl", b"", "nothing to train on"),
        ("a.docx", b"PK", "ending"),
    ],
    ids=range(10),
)
def test_a_broken_file_names_the_cause(llama, tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(SkyliftError, match=message):
        harness.epoch(llama, tmp_path / name)


def test_parquets_null_fields_do_not_reach_tool_arguments(tmp_path):
    calls = [{"messages": [{"tool_calls": [{"arguments": arguments}]}]} for arguments in ({"a": 1}, {"b": 2})]
    pyarrow.parquet.write_table(pa.Table.from_pylist(calls), tmp_path / "a.parquet")
    assert [row.value for row in read_rows(tmp_path / "a.parquet", DataConfig())] == calls


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.tsv", "a.parquet"])
def test_a_files_name_need_not_be_utf8(name):
    assert [row.value for row in read("\udcca\udcfd" + name, FORMS[name])] == ROWS


def test_a_parquet_column_that_no_schema_reads_still_says_which_cells_are_filled(tmp_path):
    columns = {"text": ["a", "b", "c"], "remark": ["seen", None, ""], "stars": [None, 0, 2], "tags": [[], ["x"], None]}
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "a.parquet")
    rows = read_rows(tmp_path / "a.parquet", DataConfig())
    filled = [[name for name, value in row.value.items() if value is not None] for row in rows]
    assert filled == [["text", "remark"], ["text", "stars", "tags"], ["text", "stars"]]


def test_folders_globs_and_the_hub_give_the_same_samples(llama, tmp_path, monkeypatch):
    rows, folder = tiny.chat_rows(6), tmp_path / "owner" / "set"
    folder.mkdir(parents=True)
    for part in range(3):
        tiny.write_rows(folder / f"train-{part}.jsonl", rows[2 * part : 2 * part + 2])
    (folder / "README.md").write_text("About this set")
    expected = harness.epoch(llama, tiny.write_rows(tmp_path / "all.jsonl", rows))
    assert harness.epoch(llama, folder) == harness.epoch(llama, tmp_path / "**" / "train-*") == expected
    monkeypatch.chdir(tmp_path)  # `datasets` takes a local folder for the repository of that name
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "hub")
    assert harness.epoch(llama, "hf://owner/set?split=train") == expected
    with pytest.raises(SkyliftError, match="one of train"):
        harness.epoch(llama, "hf://owner/set?split=test")


@pytest.mark.parametrize(("scheme", "module"), [("modelscope", "modelscope"), ("modelers", "openmind_hub")])
def test_models_come_from_other_hubs_through_their_clients(llama, chats, tmp_path, monkeypatch, scheme, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SkyliftError, match=rf"\[{scheme}\]"):
        harness.epoch(f"{scheme}://owner/name", chats)
    client = types.SimpleNamespace(snapshot_download=lambda name, allow_patterns: str({"owner/name": llama}[name]))
    client.__spec__ = ModuleSpec(module, None)
    monkeypatch.setitem(sys.modules, module, client)
    remote = harness.train(f"{scheme}://owner/name", chats, tmp_path / "remote", steps=1)
    assert remote[0]["loss"] == harness.train(llama, chats, tmp_path / "local", steps=1)[0]["loss"]
