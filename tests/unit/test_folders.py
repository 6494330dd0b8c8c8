"""Which files of a folder are read, and that the others are named."""

import os

import openpyxl
import pytest

import harness
import tiny
from skylift import DataConfig, SkyliftError
from skylift.data.locate import locate, locate_all


def make(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("x")


def listing(folder, pattern="", **options):
    found = locate(str(folder / pattern), **options)
    return " ".join(str(file.relative_to(folder)) for file in found.files), " ".join(found.notes)


@pytest.mark.parametrize("pattern", ["", "**"])
def test_every_file_is_read_or_named_once(tmp_path, pattern):
    data = "licence_faq.txt license.jsonl licensed.csv readme_writing.md sub/readmes_scraped.json"
    others = (
        "LICENSE LICENSE-MIT.txt README_zh.md readme.txt dataset_info.json a.yaml b.xls c.jsonl.bz2 sub/d.bin ~$e.xlsx"
    )
    others += " .hidden.jsonl" * (not pattern)  # a glob does not match it
    make(tmp_path, f"{data} {others}")
    files, notes = listing(tmp_path, pattern)
    assert files == data
    named = [word.rstrip(",.") for word in notes.split()]
    assert [named.count(name) for name in others.split()] == [1] * len(others.split())


def test_many_files_are_counted_and_do_not_hide_a_rare_one(tmp_path):
    make(tmp_path, "rows.jsonl z.docx " + " ".join(f"images/{number}.png" for number in range(40)))
    _, notes = listing(tmp_path)
    assert "z.docx" in notes
    assert "29 more .png files" in notes


@pytest.mark.parametrize("pattern", ["", "**/*.*"])
@pytest.mark.parametrize(
    ("trained", "validation", "test"),
    [
        ("extra.jsonl train.jsonl", "val.jsonl", "test.jsonl"),
        ("data/train-00000-of-00001-3fa9.parquet", "", "data/test-00000-of-00002-77c1.parquet"),
        ("Training/a.txt", "Validation/a.txt", "Testing/train_times.txt"),
        ("qa_train.csv.gz", "qa_dev.csv.gz", "qa_test.csv.gz"),
        ("train_sft-01.json", "", "test_sft-01.json"),
        ("wiki.train.txt", "wiki.valid.txt", "wiki.test.txt"),
        ("MyTrainSet.json", "", "MyTestSet.json"),
        ("训练集.csv", "验证集.csv", "测试集.csv"),
    ],
    ids=range(8),
)
def test_held_out_splits_are_not_trained_on(tmp_path, pattern, trained, validation, test):
    make(tmp_path, f"{trained} {validation} {test}")
    files, notes = listing(tmp_path, pattern)
    assert files == trained
    assert all(name in notes for name in (validation, test))
    assert listing(tmp_path, pattern, training=False)[0] == (validation or test)
    assert len(listing(tmp_path, pattern, training=None)[0].split()) == len(f"{trained} {validation} {test}".split())


def test_a_name_that_only_may_be_a_split_is_read_with_a_warning(tmp_path):
    make(tmp_path, "a/blood_test.jsonl a/contest.jsonl a/train.jsonl b/chats.jsonl b/test.jsonl test/x.jsonl")
    assert listing(tmp_path, "a") == (
        "a/blood_test.jsonl a/contest.jsonl a/train.jsonl",
        "read for training, though named like a held-out split: blood_test.jsonl.",
    )
    assert "held-out split: test.jsonl" in listing(tmp_path, "b")[1]
    assert listing(tmp_path, "test") == ("test/x.jsonl", "")
    assert listing(tmp_path, "b/test*") == ("b/test.jsonl", "")


def test_a_held_out_split_that_the_shell_listed_gives_a_warning(tmp_path):
    make(tmp_path, "test.jsonl train.jsonl")
    test, train = locate_all([str(file) for file in sorted(tmp_path.iterdir())], DataConfig())
    assert (len(test.files), train.notes) == (1, [])
    assert "--eval-data" in test.notes[0]


@pytest.mark.parametrize("pattern", ["", "**/*.json*", "*"])
def test_what_training_wrote_is_not_data(tmp_path, pattern):
    make(tmp_path, "rows.jsonl runs/a/run.json runs/a/metrics.jsonl runs/a/rollouts/step-1.jsonl")
    make(tmp_path, "base/config.json base/merges.txt base/model.safetensors lora/adapter_config.json")
    make(tmp_path, "lora/adapter_model.safetensors scores/results.json scores/answers.jsonl")
    make(tmp_path, f"cache/data/{'ab' * 16}/store.json")
    files, notes = listing(tmp_path, pattern)
    assert files == "rows.jsonl"
    assert not locate(str(tmp_path / pattern)).stores
    assert all(name in notes for name in ("runs/a/", "base/", "lora/", "scores/", "cache/data/"))
    assert listing(tmp_path, "runs/*/rollouts/*.jsonl") == ("runs/a/rollouts/step-1.jsonl", "")


@pytest.mark.parametrize("output", ["out", ""])
def test_a_run_inside_its_data_folder_resumes(llama, tmp_path, output):
    tiny.write_rows(tmp_path / "rows.jsonl", tiny.chat_rows(8))
    harness.train(llama, tmp_path, tmp_path / output, steps=1)
    assert [line["step"] for line in harness.train(llama, tmp_path, tmp_path / output, steps=2)] == [1, 2]


def test_a_folder_trains_on_one_split_and_says_so_each_time(llama, tmp_path, capsys):
    rows = tiny.chat_rows(6)
    tiny.write_rows(tmp_path / "test.jsonl", rows[4:])
    expected = harness.epoch(llama, tiny.write_rows(tmp_path / "train.jsonl", rows[:4]))
    for _ in range(2):
        assert harness.epoch(llama, tmp_path) == expected
        assert capsys.readouterr().err.count("test.jsonl") == 1


def test_a_workbook_beside_its_export_or_with_no_table_is_left_out(tmp_path):
    make(tmp_path, "a.csv")
    for name, row in {"a": ["prompt", "completion"], "b": ["prompt", "completion"], "budget": ["May", 3]}.items():
        book = openpyxl.Workbook()
        book.active.append(row)
        book.save(tmp_path / f"{name}.xlsx")
    files, notes = listing(tmp_path)
    assert files == "a.csv b.xlsx"
    assert all(name in notes for name in ("a.xlsx", "budget.xlsx"))


def test_a_loop_of_links_and_a_pipe_are_named(tmp_path):
    make(tmp_path, "sub/a.jsonl")
    (tmp_path / "sub" / "up").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe.jsonl")
    files, notes = listing(tmp_path)
    assert files == "sub/a.jsonl"
    assert all(name in notes for name in ("sub/up/", "pipe.jsonl"))


@pytest.mark.parametrize(("name", "advice"), [("a.xls", "as CSV"), ("a.zip", "Unpack"), ("a.dat", "Rename")])
def test_only_a_text_file_is_told_to_be_renamed(tmp_path, name, advice):
    make(tmp_path, name)
    with pytest.raises(SkyliftError, match=advice):
        locate(str(tmp_path / name))
