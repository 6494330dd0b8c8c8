"""What the built-in rewards and the benchmarks take for a model's answer, and for a row's."""

import json
from types import SimpleNamespace

import pytest

import published
import tiny
from skylift import RlConfig
from skylift.data.templates.thoughts import Thoughts
from skylift.evals.eval_model import EvalModel
from skylift.evals.tasks import TASKS
from skylift.rl.episode import Episode
from skylift.rl.rewards import Rewards
from skylift.rl.stall import StallCheck
from skylift.rl.user_code import Handler
from skylift.sampling.base import SamplingParams

USER = [{"role": "user", "content": "Begin with <think>"}]
HANDLER = Handler()
# The worker's own handler, behind the JSON that its pipe carries, without the seconds that a process takes to start.
IN_PROCESS = SimpleNamespace(
    map=lambda function, items: list(map(function, items)),
    call=lambda name, *arguments, seconds: getattr(HANDLER, name)(*json.loads(json.dumps(arguments))),
)


def earned(name, texts, truth=None, tokenizer=None, prompt=None, **options):
    if tokenizer:
        prompt = prompt or tokenizer.apply_chat_template(USER, add_generation_prompt=True, tokenize=False)
    ids = tokenizer.encode(prompt) if tokenizer else [1]
    group = [Episode(0, ids, [2], [1], turns=[{"role": "assistant", "content": text}]) for text in texts]
    rewards = Rewards(RlConfig(reward=(name,), **options), IN_PROCESS, {}, tokenizer)
    rewards.score([({"prompt": USER, "truth": truth}, group)], 0)
    return [episode.reward for episode in group]


def writing(opening, closing, prefilled=""):
    """A template that writes a thought between these marks."""
    thought = f"{{% if m.reasoning_content %}}{opening}{{{{ m.reasoning_content }}}}{closing}{{% endif %}}"
    template = tiny.CHATML.replace("{{ m.content }}", thought + "{{ m.content }}")
    return tiny.tokenizer(template.removesuffix("{% endif %}") + prefilled + "{% endif %}")


# What each family's model says after its template's generation prompt.
FAMILIES = {
    "qwen3": "<think>\n{}\n</think>\n\n{}",
    "qwen3_5_think": "{}\n</think>\n\n{}",
    "deepseek_r1_distill": "{}\n</think>\n\n{}",
    "glm4moe": "\n<think>{}</think>\n{}",
    "glm5": "{}</think>{}",
    "olmo3_think": "{}</think>{}",
    "gptoss": "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}",
    "gemma4": "<|channel>thought\n{}\n<channel|>{}",
    "gemma4_v5": "<|channel>thought\n{}\n<channel|>{}",
    "mistral_medium_3_5": "[THINK]{}[/THINK]{}",
    "inkling": "<|content_thinking|>{}<|end_message|><|message_model|><|content_text|>{}<|end_message|>",
    "muse_glimmer": " to=self<|message|>{}<|eom|><|start|>assistant to=user<|message|>{}",
}
MADE_UP = {
    "in the template": (lambda: writing("<plan>", "</plan>"), "<plan>{}</plan>{}"),
    "in the prompt": (lambda: writing("<plan>", "</plan>", "<plan>So,"), "{}</plan>{}"),
    "in the vocabulary": (lambda: tiny.tokenizer(specials=["<x:think>", "</x:think>"]), "<x:think>{}</x:think>{}"),
    "kimi": (lambda: tiny.tokenizer(specials=["◁think▷", "◁/think▷"]), "◁think▷{}◁/think▷{}"),
}


@pytest.mark.parametrize("name", [*FAMILIES, *MADE_UP])
def test_only_what_follows_a_finished_thought_is_graded(name):
    tokenizer, shape = (published.tokenizer(name), FAMILIES[name]) if name in FAMILIES else MADE_UP[name]
    tokenizer = tokenizer if name in FAMILIES else tokenizer()
    cut_off = shape.partition("{}")[0] + "31"
    texts = [shape.format(r"\boxed{8}?", "31"), shape.format(r"\boxed{31}?", "8"), cut_off]
    assert earned("math", texts, "31", tokenizer) == earned("exact", texts, "31", tokenizer) == [1, 0, 0]
    assert earned("format", texts, None, tokenizer) == [1, 1, 0]


@pytest.mark.parametrize(
    ("name", "text"),
    [("qwen3", "31"), ("qwen3_5_nothink", "31"), ("deepseekv3_v5", "31"), ("gptoss", "<|channel|>final<|message|>31")],
)
def test_a_reply_needs_no_thought(name, text):
    assert earned("exact", [text], "31", published.tokenizer(name)) == [1]


def test_a_thought_is_open_where_a_prompt_or_a_tools_output_ends_in_its_mark():
    tokenizer, texts = tiny.tokenizer(None), ["31", "So</think>31"]
    assert earned("exact", texts, "31", tokenizer, "Sum? <think>\n") == [0, 1]
    assert earned("exact", texts, "31", tokenizer, "Use <think> tags. Sum?") == [1, 1]
    assert earned("format", texts, None, tokenizer, "<think>", format="So</think>.+") == [0, 1]
    result = tokenizer.encode("5<think>")
    turns = [{"role": "assistant", "content": "31"}]
    episode = Episode(0, [1], [2, *result, 2], [1, *[0] * len(result), 1], turns=turns)
    Rewards(RlConfig(reward=("exact",)), IN_PROCESS, {}, tokenizer).score(
        [({"prompt": USER, "truth": 31}, [episode])], 0
    )
    assert episode.reward == 0


def test_another_familys_marks_are_skipped_only_at_the_start_and_earn_no_format_reward():
    texts = ["<seed:think>8</seed:think>31", "<reasoning>31", r"\boxed{31} <reasoning>it adds up</reasoning>"]
    assert earned("math", [*texts, "<think>a</think>31<think>or"], "31") == [1, 0, 1, 0]
    assert earned("format", texts, None, published.tokenizer("qwen3")) == [0, 0, 0]


@pytest.mark.parametrize(
    ("truth", "right", "wrong"),
    [
        ("6", ["<answer>6</answer>", "<answer>\n6 cats</answer> in 2 steps", "6</answer>"], [r"<answer>6\pi</answer>"]),
        ("6", ["<answer>5</answer><answer>6</answer>", "Is the answer 5?\n#### 6"], [r"\boxed{6}<answer>5</answer>"]),
        (r"\frac{\sqrt{3}}{3}", [r"<answer>1/\sqrt{3}</answer>"], ["<answer>3</answer>"]),
        (r"\$4.50", [r"\boxed{4.5}", r"It costs \$4.50.", "<answer>$4.50</answer>"], ["4", "50"]),
        ("$4.50", [r"\boxed{\$4.50}"], ["4"]),
        (r"\$12,\!345", ["It is $12,345"], ["345", "12"]),
        ("€7", ["7"], ["8"]),
        ("7 dollars", ["7"], ["8"]),
        ("7 million", [], ["7"]),
        (3e-05, [r"\boxed{0.00003}", r"\boxed{3\times10^{-5}}", "It is 3e-5"], ["3", "0"]),
        ("3e-09", [r"\boxed{0.000000003}"], ["0", "0.000000002"]),
        (1e21, [r"\boxed{10^{21}}"], ["1"]),
        (0, ["0"], ["1", ""]),
        (["9", "nine"], ["9", r"\boxed{\text{nine}}"], ["8"]),
        (r'["\\frac{1}{4}", "25\\%"]', ["0.25"], ["4"]),
        ("['9' 'nine']", ["9"], ["8"]),
        ({"target": [9]}, ["9"], ["8"]),
        ("[1, 4]", [r"\boxed{[1,4]}"], ["1", "4"]),
        ("<think>\\boxed{2}</think>So \\boxed{9}.\n#### Check\nIt holds.", ["9"], ["2"]),
    ],
)
def test_math_reads_each_form_of_an_answer(truth, right, wrong):
    assert earned("math", right + wrong, truth) == [1] * len(right) + [0] * len(wrong)


@pytest.mark.parametrize(
    ("truth", "right", "wrong"),
    [
        ("Oslo", ["<think>Bergen</think><answer> Oslo </answer>"], ["<answer>oslo</answer>"]),
        (9.0, ["9", "9.00"], ["9 cats", ""]),
        (2e-05, ["0.00002"], ["2"]),
        (r"\$1,200", ["$1200", "1,200"], ["1"]),
        ("007", ["007"], ["7"]),
        (True, ["True", "true"], ["1"]),
        (["Oslo", "Kristiania"], ["Kristiania"], ["Bergen"]),
        (json.dumps(["Tromsø"]), ["Tromsø", json.dumps(["Tromsø"])], ["Oslo"]),
    ],
)
def test_exact_reads_each_form_of_an_answer(truth, right, wrong):
    assert earned("exact", right + wrong, truth) == [1] * len(right) + [0] * len(wrong)


def test_a_benchmark_grades_as_the_rewards_do():
    texts = ["<think>#### 8</think>31", "<think>31", "[THINK]31[/THINK]None", "<answer>31</answer> in 2 steps"]
    assert [TASKS["gsm8k"].grade(text, "31")["correct"] for text in texts] == [True, False, False, True]
    assert TASKS["bbh"].grade("<think>the answer is (A)</think>So the answer is (B).", "(B)")["correct"]
    tokenizer = tiny.tokenizer(specials=["<x:think>", "</x:think>"])
    thoughts = Thoughts.of(tokenizer)
    model = EvalModel(tokenizer, [], None, None, None, frozenset(thoughts.token_ids(tokenizer)))
    said = model._decode([1], tokenizer.encode("<x:think>31"), SamplingParams())  # Decoding keeps special marks.
    assert not TASKS["gsm8k"].grade(said, "31", thoughts)["correct"]


@pytest.mark.parametrize(
    ("has_critic", "steps", "warned"),
    [
        (False, [[[0, 0], [1, 1]]] * 4, 1),
        (False, [[[0, 0]], [[0, 0]], [[0, 0], [0, 1]], [[0, 0]], [[0, 0]]], 0),
        (False, [[[2, 2]]] * 30, 2),
        (True, [[[0], [0]]] * 3, 1),
        (True, [[[0, 0], [1, 1]]] * 3, 0),
        (True, [[[0]], [[1]], [[0]], [[1]]], 0),
    ],
)
def test_steps_without_an_advantage_are_reported(has_critic, steps, warned, capsys):
    check = StallCheck(has_critic)
    for step in steps:
        check.observe([[Episode(0, [1], reward=reward) for reward in group] for group in step])
    assert capsys.readouterr().err.count("no group has had an advantage") == warned
