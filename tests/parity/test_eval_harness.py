"""Against lm-eval itself, with its own task definitions pointed at local files. Needs the `eval` extra."""

import json
from pathlib import Path

import pytest
import yaml
from test_eval import evaluate, question_rows, write_hub_mmlu  # noqa: F401

import tiny

pytestmark = pytest.mark.slow
lm_eval = pytest.importorskip("lm_eval")
LETTERED = ["question", *"ABCD", "answer"]


def lettered(names, asked):
    return {
        split: [dict(zip(names, x, strict=True)) for x in question_rows("anatomy", split)] for split in ("dev", asked)
    }


def sums(seed):
    return [{"question": x["prompt"], "answer": f"{x['completion']}\n#### 3"} for x in tiny.chat_rows(5, seed)]


MMLU = {
    split: [
        {"question": x[0], "choices": x[1:5], "answer": "ABCD".index(x[5])} for x in question_rows("anatomy", split)
    ]
    for split in ("dev", "test")
}
PASSAGES = [{"passage": x["completion"], "question": x["prompt"], "label": 1} for x in tiny.chat_rows(4)]
# task: (lm-eval's definition, subject, rows of each split, shots, changes to the definition)
CASES = {
    "mmlu": ("mmlu/default/mmlu_anatomy", "anatomy", MMLU, 5, {}),
    "ceval": ("ceval/ceval-valid_law", "law", lettered(LETTERED, "val"), 5, {}),
    "cmmlu": ("cmmlu/cmmlu_arts", "arts", lettered([x.title() for x in LETTERED], "test"), 5, {}),
    "boolq": ("super_glue/boolq/default", "boolq", {"validation": PASSAGES, "train": PASSAGES}, 0, {}),
    "gsm8k": (
        "gsm8k/gsm8k",
        "main",
        {"test": sums(0), "train": sums(1)},
        5,
        {"fewshot_config": {"sampler": "first_n"}},
    ),
    "perplexity": ("wikitext/wikitext", "text", {"test": [{"page": "nine quiet hills " * 300}]}, 0, {}),
}


def define(folder, task):
    """Write the files of a case, and beside them the definition of `local`."""
    definition, subject, splits, _, changes = CASES[task]
    (folder / subject).mkdir(parents=True)
    files = {split: str(tiny.write_rows(folder / subject / f"{split}.jsonl", rows)) for split, rows in splits.items()}
    own = {"include": str(Path(lm_eval.__file__).parent / "tasks" / f"{definition}.yaml"), "task": "local"}
    own |= {"dataset_path": "json", "dataset_name": None, "tag": []}
    own |= {"dataset_kwargs": {"data_files": files, "cache_dir": str(folder / ".cache")}}
    own |= {"training_split": None, "validation_split": None} if task == "perplexity" else changes
    (folder / "local.yaml").write_text(yaml.safe_dump(own))
    return folder


def theirs(model, folder, shots, **options):
    from lm_eval.tasks import TaskManager

    arguments = {"pretrained": str(model), "dtype": "float32"}
    manager = TaskManager(include_path=folder, include_defaults=False)
    return lm_eval.simple_evaluate("hf", arguments, ["local"], shots, device="cpu", task_manager=manager, **options)


def flat(value):
    return [x for item in value for x in flat(item)] if isinstance(value, list | tuple) else [value]


@pytest.mark.parametrize("task", CASES)
def test_the_same_answers_directly_and_through_lm_eval(evaluate, llama, tmp_path, task):  # noqa: F811
    folder, shots, generates = define(tmp_path / "task", task), CASES[task][3], task == "gsm8k"
    wanted = theirs(llama, folder, shots, gen_kwargs={"max_gen_toks": 8} if generates else None)
    samples, flags = wanted["samples"]["local"], ["--shots", shots, *(["--max-new-tokens", 8] * generates)]
    results, answers = evaluate(llama, task, folder, *flags)
    for answer, sample in zip(answers, samples[: len(CASES[task][2]["test"])] if generates else samples, strict=True):
        if task == "perplexity":
            assert sum(answer["logprobs"]) == pytest.approx(sample["resps"][0][0], rel=1e-5)
            assert results["overall"]["bits_per_byte"] == pytest.approx(
                wanted["results"]["local"]["bits_per_byte,none"]
            )
            continue
        assert results["prefixes"][answer["subject"]] + answer["question"] == sample["arguments"][0][0]
        if generates:
            assert [answer["completion"]] == sample["resps"][0]
        else:
            assert list(answer["logprobs"].values()) == pytest.approx([x[0][0] for x in sample["resps"]], abs=1e-4)
            assert results["overall"]["stderr"] == pytest.approx(wanted["results"]["local"]["acc_stderr,none"])
    results, answers = evaluate(llama, "lm-eval:local", folder, *flags, "--allow-code")
    found, replies = (flat([x["resps"] for x in each]) for each in (answers, samples))
    assert found == (replies if generates else pytest.approx(replies, abs=1e-4, rel=1e-5))
    for name, value in results["overall"].items():
        own = wanted["results"]["local"]
        assert value == pytest.approx(own.get(name, own.get(f"{name},none")), rel=1e-3)
    assert len(results["overall"]) > 1


def test_greedy_continuations_are_known(evaluate, smollm, tmp_path):  # noqa: F811
    rows = [{"text": "One, two, three, four, five,", "next": word} for word in ("six", "hills")]
    files = {"data_files": {"test": str(tiny.write_rows(tmp_path / "a.jsonl", rows))}, "cache_dir": str(tmp_path)}
    own = {"task": "local", "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    own |= {"output_type": "loglikelihood", "doc_to_text": "text", "doc_to_target": " {{next}}"}
    (tmp_path / "local.yaml").write_text(yaml.safe_dump(own | {"metric_list": [{"metric": "acc"}]}))
    _, answers = evaluate(smollm, "lm-eval:local", tmp_path, "--allow-code")
    assert [answer["acc"] for answer in answers] == [1, 0]


def test_a_definition_needs_permission_to_run_code(cli, llama, tmp_path):
    status, _, said = cli("eval", "--model", llama, "--task", "lm-eval:local", "--data", define(tmp_path / "t", "mmlu"))
    assert (status, "--allow-code true" in said) == (1, True)


def test_a_task_of_its_own_on_a_local_copy_of_the_data(evaluate, llama, tmp_path, monkeypatch):  # noqa: F811
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    hub = write_hub_mmlu(tmp_path / "hub")
    files = [{"split": split, "path": f"anatomy/{split}-*"} for split in ("test", "dev")]
    card = {"configs": [{"config_name": "anatomy", "data_files": files}]}
    (hub / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    results, answers = evaluate(llama, "lm-eval:mmlu_anatomy", hub, "--shots", 5)
    own, wanted = evaluate(llama, "mmlu", hub / "anatomy")
    assert results["overall"]["acc"] == pytest.approx(own["overall"]["accuracy"])
    found = [x[0][0] for answer in answers for x in answer["resps"]]
    assert found == pytest.approx([x for answer in wanted for x in answer["logprobs"].values()], abs=1e-4)
