"""`skylift eval`, against plain transformers on one prompt at a time."""

import csv
import json
import math
import random
import statistics
import time

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import harness
import plain
import tiny
import tiny_media
from skylift import SkyliftError
from skylift.cli.main import run
from skylift.config import DataConfig
from skylift.config.eval_tasks import EvalTask
from skylift.evals.programs import run_programs
from skylift.evals.subjects import read_subjects
from skylift.evals.tasks import TASKS
from skylift.models.decoder import Decoder

TOKENIZER = tiny.tokenizer()
SUBJECTS = ("high_school_physics", "anatomy")


def question_rows(subject, split):
    generator = random.Random(subject + split)
    count = 5 if split == "dev" else 7 if subject == "anatomy" else 4
    return [[tiny.words(generator, 1, 4) for _ in range(5)] + [generator.choice("ABCD")] for _ in range(count)]


def write_csv(path, rows, encoding="utf-8", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **options).writerows(rows)
    return path


def write_mmlu(folder):
    for subject in SUBJECTS:
        for split in ("dev", "val", "test"):
            write_csv(folder / split / f"{subject}_{split}.csv", question_rows(subject, split))
    return folder


def write_hub_mmlu(folder):
    for split in ("dev", "validation", "test"):
        for name in (*SUBJECTS, "all"):
            rows = [
                {"question": row[0], "subject": subject, "choices": row[1:5], "answer": "ABCD".index(row[5])}
                for subject in (SUBJECTS if name == "all" else [name])
                for row in question_rows(subject, split)
            ]
            (folder / name).mkdir(parents=True, exist_ok=True)
            pq.write_table(pa.Table.from_pylist(rows), folder / name / f"{split}-00000-of-00001.parquet")
    return folder


def mmlu_prompt(subject, row, shots):
    form = "{}\nA. {}\nB. {}\nC. {}\nD. {}\nAnswer:"
    heading = f"The following are multiple choice questions (with answers) about {subject.replace('_', ' ')}.\n\n"
    return (
        heading
        + "".join(f"{form.format(*x)} {x[5]}\n\n" for x in question_rows(subject, "dev")[:shots])
        + form.format(*row)
    )


@torch.no_grad()
def logprob(model, context, continuation, length=10**6):
    ids, own = TOKENIZER.encode(context + continuation)[-length - 1 :], len(TOKENIZER.encode(continuation))
    return plain.forward(model, ids, [index >= len(ids) - own for index in range(len(ids))])[0].item()


def saved(folder):
    answers = [json.loads(line) for line in (folder / "answers.jsonl").read_text().splitlines()]
    return json.loads((folder / "results.json").read_text()), answers


@pytest.fixture
def evaluate(cli, tmp_path):
    def call(model, task, data, *options):
        folder = tmp_path / f"results-{len(list(tmp_path.glob('results-*')))}"
        flags = "--model", model, "--task", task, "--data", data, "--output", folder, "--precision", "fp32"
        status, call.table, call.said = cli("eval", *flags, *options)
        assert status == 0, call.said
        return saved(folder)

    return call


@pytest.fixture
def mmlu(tmp_path):
    return write_mmlu(tmp_path / "mmlu")


def read(name, path, **options):
    return read_subjects(EvalTask(name, str(path), **options), DataConfig())[0]


@pytest.mark.parametrize("name", harness.mostly_slow(["llama", "gemma2", "qwen3_moe", "gpt2", "mamba2"], ["gemma2"]))
def test_choices_score_as_in_transformers(evaluate, family, mmlu, name):
    results, answers = evaluate(family(name), "mmlu", mmlu, "--shots", 2, "--micro-tokens", 600)
    model, right = plain.load(family(name)), {subject: [] for subject in SUBJECTS}
    asked = [(subject, row) for subject in sorted(SUBJECTS) for row in question_rows(subject, "test")]
    for answer, (subject, row) in zip(answers, asked, strict=True):
        wanted = {x: logprob(model, mmlu_prompt(subject, row, 2), f" {x}") for x in "ABCD"}
        assert answer["logprobs"] == pytest.approx(wanted, abs=1e-4)
        assert results["prefixes"][subject] + answer["question"] == mmlu_prompt(subject, row, 2)
        right[subject].append(float(max(wanted, key=wanted.get) == row[5]))
    every = [x for own in right.values() for x in own]
    assert 0 < sum(every) < len(every)
    for found, grades in [(results["overall"], every), *((results["subjects"][x], right[x]) for x in SUBJECTS)]:
        error = statistics.stdev(grades) / math.sqrt(len(grades))
        assert found == pytest.approx({"questions": len(grades), "accuracy": statistics.mean(grades), "stderr": error})
    assert results["version"] == answers[0]["version"] == 1
    assert evaluate.table.splitlines()[-1].split()[:3] == ["mmlu", "11", f"{statistics.mean(every):.4f}"]


def test_a_prefix_and_a_question_run_once(evaluate, llama, mmlu, monkeypatch):
    counts, forward = [], Decoder.forward
    monkeypatch.setattr(Decoder, "forward", lambda *x: counts.append(len(x[2].tokens)) or forward(*x))
    results, answers = evaluate(llama, "mmlu", mmlu / "test")
    assert results["shots"] == 5
    assert 0 < sum(counts) <= sum(map(len, results["prefixes"].values())) + sum(len(x["question"]) + 1 for x in answers)


def test_boolq_and_a_prompt_that_is_too_long(evaluate, llama, tmp_path):
    rows = [{"passage": "Kites fly. " * size, "question": "do kites fly", "answer": size > 1} for size in (1, 9)]
    tiny.write_rows(tmp_path / "dev.jsonl", rows)
    tiny.write_rows(tmp_path / "train.jsonl", rows * 2)
    _, answers = evaluate(llama, "boolq", tmp_path, "--max-length", 64)
    assert "1 of 2 prompts do not fit" in evaluate.said
    assert [answer["expected"] for answer in answers] == ["no", "yes"]
    model = plain.load(llama)
    for answer, row in zip(answers, rows, strict=True):
        prompt = f"{row['passage']}\nQuestion: do kites fly?\nAnswer:"
        wanted = {choice: logprob(model, prompt, f" {choice}", 64) for choice in ("no", "yes")}
        assert answer["logprobs"] == pytest.approx(wanted, abs=1e-4)


def test_perplexity_predicts_every_token_once(evaluate, llama, tmp_path):
    texts, model = ["the sky lifts a red kite over nine quiet hills", "风筝"], plain.load(llama)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"text": text} for text in [texts[0], "", texts[1]]])
    results, answers = evaluate(llama, "perplexity", rows, "--max-length", 20)
    start, text = "<|endoftext|>", texts[0]
    pairs = [(start, text[:20]), (text[19], text[20:40]), (text[:40], text[40:]), (start, texts[1])]
    wanted = [logprob(model, *pair, length=20) for pair in pairs]
    assert answers[0]["logprobs"] + answers[1]["logprobs"] == pytest.approx(wanted, abs=1e-4)
    assert results["overall"]["perplexity"] == pytest.approx(math.exp(-sum(wanted) / 52), rel=1e-4)
    assert results["overall"]["bits_per_byte"] == pytest.approx(-sum(wanted) / 52 / math.log(2), rel=1e-4)
    (tmp_path / "lines.txt").write_text("\n".join(texts), encoding="utf-8")
    again, _ = evaluate(llama, "perplexity", tmp_path / "lines.txt", "--max-length", 20, "--data.documents", "line")
    assert again["overall"] == pytest.approx(results["overall"])


@pytest.fixture(scope="module")
def memorised(llama, tmp_path_factory):
    """A model that has learned three answers by heart."""
    texts = [
        "Question: 2+2?\nAnswer: 4\n#### 4\n\nQuestion: 9",
        "Q: up?\nA: yes.\n\nQ: 9",
        "def f():\n  return 1\ndef g",
    ]
    folder, model = tmp_path_factory.mktemp("memorised"), plain.load(llama)
    plain.fit(model, [[(TOKENIZER.encode(text), [True] * len(text)) for text in texts]] * 60, lr=1e-2)
    model.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return folder


def test_generated_answers_are_graded(evaluate, memorised, tmp_path):
    sums = tiny.write_rows(tmp_path / "test.jsonl", [{"question": "2+2?", "answer": f"#### {x}"} for x in (4, 5)])
    results, answers = evaluate(memorised, "gsm8k", sums)
    assert "without its usual 5 examples" in evaluate.said
    assert [(x["completion"], x["stopped"]) for x in answers] == [(" 4\n#### 4\n\n", True)] * 2
    assert results["overall"] == {"questions": 2, "accuracy": 0.5, "stderr": 0.5, "strict_accuracy": 0.5}
    examples = [{"input": "up?", "target": target} for target in ("no", "yes")]
    (tmp_path / "navigate.json").write_text(json.dumps({"canary": "", "examples": examples}))
    _, answers = evaluate(memorised, "bbh", tmp_path / "navigate.json", "--shots", 0)
    assert [(x["subject"], x["correct"]) for x in answers] == [("navigate", False), ("navigate", True)]


def test_humaneval_runs_only_when_allowed(cli, evaluate, memorised, tmp_path):
    trace = tmp_path / "trace"
    tests = [f"def check(f):\n  open({str(trace)!r}, 'w')\n  assert f() == {x}, 'not {x}'" for x in (1, 2)]
    rows = [{"task_id": "T/0", "prompt": "def f():\n", "test": test, "entry_point": "f"} for test in tests]
    data = tiny.write_rows(tmp_path / "HumanEval.jsonl", rows)
    status, _, said = cli("eval", "--model", memorised, "--task", "humaneval", "--data", data)
    assert (status, "--allow-code true" in said, trace.exists()) == (1, True, False)
    _, answers = evaluate(memorised, "humaneval", data, "--allow-code", "true")
    assert [(x["correct"], x["fault"]) for x in answers] == [(True, None), (False, "AssertionError: not 2")]


def test_a_program_must_reach_its_end_in_time(tmp_path, monkeypatch):
    monkeypatch.setenv("A_SECRET", "1")
    endless = (
        f"import os\nif child := os.fork(): open({str(tmp_path / 'pid')!r}, 'w').write(str(child))\nwhile True: pass"
    )
    assert run_programs([endless], 1) == ["no result within 1 seconds"]
    found = run_programs(["import os; assert 'A_SECRET' not in os.environ", "exit(0)", "input()"], 30)
    assert found == [None, "it ended early, with status 0", "EOFError: EOF when reading a line"]
    time.sleep(0.1)
    child = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_few_shot_generation_is_that_of_transformers(evaluate, llama, tmp_path):
    rows = [{"question": row["prompt"], "answer": f"{row['completion']}\n#### 1"} for row in tiny.chat_rows(5)]
    tiny.write_rows(tmp_path / "train.jsonl", rows[:2])
    tiny.write_rows(tmp_path / "test.jsonl", rows[2:])
    _, answers = evaluate(llama, "gsm8k", tmp_path, "--shots", 2, "--max-new-tokens", 6)
    model = plain.load(llama)
    prefix = "".join(f"Question: {x['question']}\nAnswer: {x['answer']}\n\n" for x in rows[:2])
    for answer, row in zip(answers, rows[2:], strict=True):
        ids = torch.tensor([TOKENIZER.encode(f"{prefix}Question: {row['question']}\nAnswer:")])
        written = model.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
        assert answer["completion"] == TOKENIZER.decode(written, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("task", "completion", "expected", "correct"),
    [
        ("gsm8k", "3 boxes.\n#### 1,200\nThat took 2 steps", "1200", True),
        ("gsm8k", "She has 3, and so $18.00.", "18", True),
        ("gsm8k", "It falls by 4", "-4", False),
        ("gsm8k", "no idea", "0", False),
        ("bbh", "It is red. So the answer is (B).", "(B)", True),
        ("bbh", "So the answer is ] )", "] )", True),
        ("bbh", "(B) fails. So the answer is (A).", "(B)", False),
    ],
)
def test_grading(task, completion, expected, correct):
    assert TASKS[task].grade(completion, expected)["correct"] is correct


def test_every_layout_of_mmlu_gives_the_same_subjects(mmlu, tmp_path):
    wanted, hub = read("mmlu", mmlu), write_hub_mmlu(tmp_path / "hub")
    assert [len(subject.questions) for subject in wanted] == [7, 4]
    assert read("mmlu", mmlu / "test") == read("mmlu", hub) == read("mmlu", hub / "all") == wanted
    assert read("mmlu", hub / "anatomy") == read("mmlu", mmlu / "test" / "anatomy_test.csv") == wanted[:1]
    assert read("mmlu", mmlu / "val") != wanted
    assert [subject.questions for subject in read("mmlu", mmlu, limit=2)] == [
        subject.questions[:2] for subject in wanted
    ]
    rows, file = question_rows("anatomy", "test"), mmlu / "test" / "anatomy_test.csv"
    write_csv(file, [["Anatomy"], [], *rows, [""] * 6], "utf-16", delimiter=";")
    assert read("mmlu", mmlu) == wanted
    file.write_text("\n".join(map(", ".join, rows)))
    assert read("mmlu", mmlu) == wanted
    write_csv(file, [["Answer", "D", "C", "B", "A", "Question"], *(row[::-1] for row in rows)])
    assert read("mmlu", mmlu) == wanted


def test_a_crlf_in_a_question_is_kept_unless_the_whole_file_was_converted(tmp_path):
    for end, kept in (("\n", "a\r\nb"), ("\r\n", "a\nb")):
        (subject,) = read("mmlu", write_csv(tmp_path / "x.csv", [["a\r\nb", *"1234A"]], lineterminator=end), shots=0)
        assert subject.questions[0].text.startswith(kept)


def test_the_chinese_benchmarks(tmp_path):
    row, asked = ["风筝靠什么飞？", "风", "水", "火", "土", "A"], "风筝靠什么飞？\nA. 风\nB. 水\nC. 火\nD. 土\n答案："
    for split in ("dev", "val", "test"):
        rows = [["id", "question", *"ABCD", "answer"], [0, *row]]
        write_csv(tmp_path / "ceval" / split / f"law_{split}.csv", [x[:-1] if split == "test" else x for x in rows])
        write_csv(tmp_path / "cmmlu" / split / "arts.csv", [["", "Question", *"ABCD", "Answer"], [0, *row]], "gbk")
    (ceval,), (cmmlu,) = (read(name, tmp_path / name, shots=1) for name in ("ceval", "cmmlu"))
    assert ceval.prefix == f"以下是中国关于法学的单项选择题，请选出其中的正确答案。\n\n{asked} A\n\n"
    assert cmmlu.prefix == f"以下是关于艺术学的单项选择题，请直接给出正确答案的选项。\n\n{asked} A\n\n"
    assert [(x.text, x.expected) for x in ceval.questions + cmmlu.questions] == [(asked, "A")] * 2
    with pytest.raises(SkyliftError, match=r"law_test.csv, line 2: the question has no answer"):
        read("ceval", tmp_path / "ceval" / "test")


def test_bbh_takes_its_examples_from_cot_prompts(tmp_path):
    for folder in ("bbh", "cot-prompts"):
        (tmp_path / folder).mkdir()
    (tmp_path / "bbh" / "snarks.json").write_text('{"canary": "x", "examples": [{"input": "c", "target": "(A)"}]}')
    (tmp_path / "cot-prompts" / "snarks.txt").write_text("canary\n-----\nPick.\n\nQ: a\nA: One.\n\nQ: b\nA: Two.")
    (subject,) = read("bbh", tmp_path, shots=1)
    assert (
        subject.prefix + subject.questions[0].text == "Pick.\n\nQ: a\nA: One.\n\nQ: c\nA: Let's think step by step.\n"
    )


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ('a,1,2,3,4,A\n"b\nc",1,2,3,4,B\nd,1,2,3,C\n', "", "line 4: the row has 5 cells"),
        ("a,1,2,3,4,A\nb,1,2,3,4,2\n", "", "line 2: the answer is '2'. Make it A, B, C or D"),
        ('a,1,2,3,4,A\n"b,1,2,3,4,B\n', "", "line 2: its quotes do not match"),
        ("", "", "has no questions"),
        (None, "--shots 6", "has 5 examples for anatomy, and 6 are wanted"),
        (None, "--max-new-tokens 4", "--max-new-tokens has no effect on mmlu"),
        (None, "--allow-code", "--allow-code has no effect on mmlu"),
        (None, "--task mlu", "unknown task 'mlu'"),
        (None, "--task boolq", "no header names a column passage"),
        (None, "--output {}/test/anatomy_test.csv/x", "cannot be written"),
    ],
)
def test_refusals(cli, llama, mmlu, content, options, message):
    if content is not None:
        (mmlu / "test" / "anatomy_test.csv").write_text(content)
    status, _, said = cli("eval", "--model", llama, "--task", "mmlu", "--data", mmlu, *options.format(mmlu).split())
    assert (status, message in said) == (1, True), said


def test_results_are_not_written_over(cli, llama, mmlu):
    (mmlu / "results.json").write_text("mine")
    status, _, said = cli("eval", "--model", llama, "--task", "mmlu", "--data", mmlu, "--output", mmlu)
    assert (status, "already holds results" in said, (mmlu / "results.json").read_text()) == (1, True, "mine")


@pytest.fixture
def tasks(mmlu, tmp_path):
    """For each task, its data and options."""
    rows = [{"question": row["prompt"], "answer": "#### 1"} for row in tiny.chat_rows(3)]
    texts = tiny.write_rows(tmp_path / "texts.jsonl", [{"text": "nine quiet hills " * 9}])
    sums = tiny.write_rows(tmp_path / "sums.jsonl", rows)
    return {"mmlu": (mmlu, "shots=1,limit=3"), "perplexity": (texts, ""), "gsm8k": (sums, "shots=0,max-new-tokens=5")}


def entries(tasks):
    return [f"{name}={path}?{options}" for name, (path, options) in tasks.items()]


def assert_same_answers(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        assert one.pop("logprobs", 0) == pytest.approx(other.pop("logprobs", 0), abs=2e-4)
        assert one == other


def assert_as_on_the_export(evaluate, tasks, output, step):
    for name, (path, options) in tasks.items():
        flags = [f"--{word}" for word in options.split(",") if word] + ["--max-length=96"] * (name == "perplexity")
        results, answers = evaluate(output / "model", name, path, *flags)
        assert_same_answers(saved(output / "evals" / f"step-{step:08}" / name)[1], answers)
        wanted = results["overall"]["perplexity" if name == "perplexity" else "accuracy"]
        assert harness.metrics(output)[-1][f"eval_{name}"] == pytest.approx(wanted, rel=1e-4)


def test_evaluation_during_training_leaves_it_alone(evaluate, family, chats, tasks, tmp_path):
    model, options = family("gpt2"), {"steps": 3, "lr": 1e-2, "dropout": True, "max_length": 96}
    lines = harness.train(model, chats, tmp_path / "out", eval_tasks=entries(tasks), eval_every=2, **options)
    assert ["eval_mmlu_stderr" in line for line in lines] == [False, True, True]
    harness.train(model, chats, tmp_path / "without", **options)
    harness.assert_same_run(tmp_path / "out", tmp_path / "without", tolerance=1e-7)
    assert_as_on_the_export(evaluate, tasks, tmp_path / "out", 3)


LAYOUTS = {
    "fsdp": ("llama", "", {"dropout": True, "model_config": {"attention_dropout": 0.1}}),
    "tp": ("llama", "tp=2", {}),
    "pp": ("llama", "pp=2", {"lora__rank": 2}),
    "cp": ("llama", "cp=2 cp_mode=ring", {}),
    "ep": ("glm4_moe", "ep=2", {}),
}


@pytest.mark.parametrize("layout", harness.mostly_slow(LAYOUTS, ["tp"]))
def test_evaluation_under_a_layout(evaluate, family, ranks, chats, tasks, tmp_path, layout):
    name, words, options = LAYOUTS[layout]
    options = options | {"steps": 2, "lr": 1e-2, "max_length": 96, "eval_every": 1, "eval_tasks": entries(tasks)}
    ranks.run(2, harness.train, family(name), chats, tmp_path / "out", **options, **harness.parallel(words))
    assert_as_on_the_export(evaluate, tasks, tmp_path / "out", 2)


@pytest.mark.slow
@pytest.mark.parametrize("staleness", [0, 1])
def test_evaluation_during_rl_ignores_its_temperature(evaluate, llama, prompts, tasks, tmp_path, staleness):
    options = {"method": "grpo", "rl__reward": "length", "rl__temperature": 0.5, "rl__max_new_tokens": 4}
    options |= {"rl__staleness": staleness, "steps": 2, "max_length": 96, "eval_every": 1}
    harness.train(llama, prompts, tmp_path / "out", eval_tasks=entries(tasks), **options)
    assert_as_on_the_export(evaluate, tasks, tmp_path / "out", 2)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_evaluation_of_a_model_that_trains_on_images(evaluate, ranks, tasks, tmp_path, size):
    model, data = tiny_media.save(tmp_path / "model", "idefics3"), tiny_media.write_chats(tmp_path)[0]
    options = {"steps": 2, "lr": 1e-2, "max_length": 96, "eval_every": 1, "eval_tasks": entries(tasks)}
    ranks.run(size, harness.train, model, data, tmp_path / "out", **options)
    assert_as_on_the_export(evaluate, tasks, tmp_path / "out", 2)


@pytest.mark.slow
def test_ranks_divide_the_questions(evaluate, llama, ranks, tasks, tmp_path):
    for name, flags in (("mmlu", []), ("gsm8k", ["--max-new-tokens", "5"])):
        command = f"eval --model {llama} --task {name} --data {tasks[name][0]} --output {tmp_path / f'two-{name}'}"
        assert ranks.run(2, run, [*command.split(), "--precision", "fp32", *flags]) == [0, 0]
        assert_same_answers(saved(tmp_path / f"two-{name}")[1], evaluate(llama, name, tasks[name][0], *flags)[1])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {"eval_tasks": ["mmlu"]}, "takes NAME=PATH"),
        ("llama", {"eval_tasks": ["humaneval=x"]}, "may run code"),
        ("llama", {"eval_tasks": ["mmlu=nowhere"]}, "does not exist"),
        ("llama", {"method": "reward"}, "a reward model gives scores"),
        ("llama4", {"max_length": 16}, "is set up for the run's 16"),
        ("qwen2_moe", {"max_length": 16}, "its sliding window exists only in a mask"),
    ],
)
def test_training_refuses_before_it_begins(family, mmlu, tmp_path, name, options, message):
    texts = tiny.write_rows(tmp_path / "texts.jsonl", [{"text": "nine quiet hills " * 9}])
    with pytest.raises(SkyliftError, match=message):
        harness.train(family(name), texts, tmp_path / "out", **{"eval_tasks": [f"mmlu={mmlu}"], **options})
    assert not (tmp_path / "out").exists()
