"""Recognising a row's schema from its columns, and parsing it into a `Record`."""

import os
from dataclasses import dataclass, field
from typing import Any, Literal

from skylift.data.columns import MEDIA
from skylift.data.media import markers
from skylift.data.messages import Message, as_label, as_list, as_structure, as_text, as_turns, conversation, tool_list
from skylift.data.readers.row import Passage
from skylift.errors import RowError
from skylift.types import MEDIA_KINDS

Kind = Literal["documents", "captions", "chats", "pairs", "labelled", "steps", "prompts"]
KIND_NAMES = {
    "documents": "plain text",
    "captions": "plain text with media",
    "chats": "chats",
    "pairs": "preference pairs",
    "labelled": "answers labelled yes or no",
    "steps": "answers labelled step by step",
    "prompts": "prompts without answers",
}
STEP_SEPARATOR = "\n"
_TRUTH_COLUMNS = ("reward_model", "ground_truth", "answer", "solution", "output", "completion", "response")
_TEMPLATE_KWARGS = {"enable_thinking", "thinking", "reasoning_effort"}


@dataclass
class Record:
    schema: str
    kind: Kind
    prompt: list[Message] = field(default_factory=list)  # context: never trained on
    answers: list[list[Message]] = field(default_factory=list)  # each continues the prompt, and is trained on
    tools: list[dict[str, Any]] = field(default_factory=list)
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # variables for the chat template
    labels: list[float] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)
    ground_truth: Any = None
    passage: Passage | None = None
    verbatim: bool = False  # the text already has its role markers, and takes no template


def parse(row: dict[str, Any]) -> Record:
    # A table that mixes schemas fills the other schemas' columns with nulls.
    filled = {name: value for name, value in row.items() if value is not None}
    record = _recognise(filled) if len(filled) < len(row) else None
    if record is None or record.kind == "prompts":
        record = _recognise(row) or record
    if record is None:
        raise RowError(
            f"no known schema has the columns {', '.join(row) or '(none)'}. Add what is missing, or map your names "
            "with --data.columns, as in prompt=YOURS completion=YOURS, messages=YOURS or text=YOURS."
        )
    if record.passage and any(media_lists(row).values()):
        record = Record("captions", "captions", [{"role": "user", "content": record.passage.text}])
        markers.bind(record.prompt, media_lists(row))
    elif not record.passage:
        _add_context(record, row)
    return record


def media_lists(row: dict[str, Any]) -> dict[str, list[Any]]:
    """For each kind of media that the row has a column for, the entries of that column."""
    lists: dict[str, list[Any]] = {}
    for kind in MEDIA_KINDS:
        for name in (f"{kind}s", kind):
            value = row.get(name)
            if isinstance(value, str) and value.lstrip().startswith(("[", "{")):  # in a table's cell
                value = as_structure(value, name)
            if isinstance(value, list) or (value and value == value):  # pandas writes an empty cell as NaN
                lists[kind] = lists.get(kind) or (value if isinstance(value, list) else [value])
    return lists


def as_prompt(row: dict[str, Any]) -> Record:
    """The row up to its final answer, if it has one. That answer becomes the ground truth that rewards compare with."""
    context = _prompt_turns({name: value for name, value in row.items() if value is not None})
    if context is None:
        record = parse(row)
        if not record.prompt or record.kind == "captions":
            raise RowError("the row has no prompt. Map yours with --data.columns prompt=YOURS.")
        return Record(record.schema, "prompts", record.prompt, [], record.tools, record.template_kwargs)
    record = Record(f"{context[0]}, as prompts", "prompts", context[1])
    if name := _first_column(row, *_TRUTH_COLUMNS):
        truth = _verl_ground_truth(row) if name == "reward_model" else row[name]
        record.ground_truth = truth[-1]["content"] if _is_chat(truth) else truth
    elif record.prompt and record.prompt[-1]["role"] == "assistant":
        record.ground_truth = record.prompt.pop()["content"]
    if not any(turn["content"].strip() for turn in record.prompt) and not any(media_lists(row).values()):
        raise RowError("the row's prompt is empty. Fill it, or remove the row.")
    _add_context(record, row)
    return record


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[-1], dict) and "content" in value[-1]


def _add_context(record: Record, row: dict[str, Any]) -> None:
    record.tools = tool_list(row.get("tools") or row.get("functions"))
    record.template_kwargs = as_structure(row.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(record.template_kwargs, dict) or record.template_kwargs.keys() - _TEMPLATE_KWARGS:
        raise RowError(f"'chat_template_kwargs' may set only {', '.join(sorted(_TEMPLATE_KWARGS))}. Remove the rest.")
    system = as_text(row.get("system"), "system")
    opening = (record.prompt or next(iter(record.answers), []))[:1]
    if opening and opening[0]["role"] == "system":
        if system.strip() and system != opening[0]["content"]:
            raise RowError("the row has a 'system' column and a different system turn. Keep one of them.")
    elif system.strip():
        record.prompt.insert(0, {"role": "system", "content": system})
    answers = [turn for answer in record.answers for turn in answer]
    markers.bind(record.prompt + answers * (record.kind == "chats"), media_lists(row))
    if record.kind != "chats" and any("media" in turn for turn in answers):
        raise RowError("an answer that is compared or labelled has media. Move them to the prompt.")


def _first_column(row: dict[str, Any], *names: str) -> str | None:
    return next((name for name in names if name in row), None)


def _prompt_turns(row: dict[str, Any]) -> tuple[str, list[Message]] | None:
    """The schema's name, and the turns that come before the row's separate answer, if it has one."""
    turns: list[Message]
    if name := _first_column(row, "messages", "conversations"):
        return "OpenAI messages" if name == "messages" else "ShareGPT", conversation(row[name], name)
    if "instruction" in row:
        parts = (as_text(row.get(name), name) for name in ("instruction", "input"))
        schema, turns = "Alpaca", [{"role": "user", "content": "\n".join(part for part in parts if part.strip())}]
    elif name := _first_column(row, "prompt", "question", "input"):
        schemas = {"prompt": "prompt/completion", "question": "question/answer", "input": "Alpaca"}
        schema, turns = schemas[name], as_turns("user", row[name], name)
        if name == "prompt" and len(turns) > 1:  # TRL trains on the completion alone
            turns = [turn | {"weight": 0} for turn in turns]
    else:
        return None
    history = []
    for exchange in as_list(row.get("history"), "history"):
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise RowError("an entry of 'history' is not a pair. Write each as [question, answer].")
        history += as_turns("user", exchange[0], "history") + as_turns("assistant", exchange[1], "history")
    return schema, history + turns


def _recognise(row: dict[str, Any]) -> Record | None:
    schema, turns = _prompt_turns(row) or ("", [])
    if "chosen" in row and "rejected" in row:
        return _pair(schema, turns, row["chosen"], row["rejected"])
    if "chosen" in row or "rejected" in row:
        return None
    whole = schema in ("OpenAI messages", "ShareGPT")
    answer = None if whole else _first_column(row, "output", "completion", "response", "answer")
    if not schema or not (whole or answer or row.keys() & {"completions", "ground_truth", "solution", "reward_model"}):
        if name := _first_column(row, "text", *["caption"] * any(media_lists(row).values())):
            return Record("plain text", "documents", passage=Passage(as_text(row[name], name)))
        return Record("RL prompts", "prompts", turns) if row.keys() - set(MEDIA) == {"prompt"} else None
    if answer and isinstance(both := row[answer], list) and len(both) == 2 and all(isinstance(x, str) for x in both):
        return _pair(schema, turns, *both)
    if "completions" in row and "labels" in row:
        return _steps(turns, row)
    if not whole and not answer:
        return _without_answer(turns, row)
    turns += as_turns("assistant", row[answer], answer) if answer else []
    # A column named "label" often holds a topic or a class. Only a yes or a no makes the row a labelled one.
    label_column = "kto_tag" if "kto_tag" in row else "label" if _is_binary_label(row.get("label")) else None
    if label_column:
        label = as_label(row[label_column], label_column)
        return Record(f"{schema}, labelled", "labelled", turns[:-1], [turns[-1:]], labels=[label])
    return Record(schema, "chats", [], [turns])


def _is_binary_label(value: Any) -> bool:
    return str(value).strip().lower() in ("true", "false", "yes", "no", "0", "1", "0.0", "1.0")


def _verl_ground_truth(row: dict[str, Any]) -> Any:
    rule = as_structure(row["reward_model"], "reward_model")
    if not isinstance(rule, dict) or "ground_truth" not in rule:
        raise RowError("'reward_model' has no ground_truth. Add it.")
    return rule["ground_truth"]


def _without_answer(turns: list[Message], row: dict[str, Any]) -> Record | None:
    if "reward_model" in row:
        return Record("veRL prompts", "prompts", turns, ground_truth=_verl_ground_truth(row))
    name = _first_column(row, "ground_truth", "solution")
    return Record("RL prompts", "prompts", turns, ground_truth=row[name]) if name else None


def _pair(schema: str, prompt: list[Message], chosen: Any, rejected: Any) -> Record:
    answers = [as_turns("assistant", chosen, "chosen"), as_turns("assistant", rejected, "rejected")]
    name = f"{schema} pairs" if schema in ("Alpaca", "ShareGPT") else "TRL pairs"
    if all(answer and answer[0]["role"] != "assistant" for answer in answers):  # each repeats the prompt
        shared = 0
        while shared < min(map(len, answers)) - 1 and answers[0][shared] == answers[1][shared]:
            shared += 1
        if any(answer[shared]["role"] != "assistant" for answer in answers):
            raise RowError("'chosen' and 'rejected' answer different prompts. Give them the same earlier turns.")
        return Record(name, "pairs", answers[0][:shared], [answer[shared:] for answer in answers])
    if prompt:
        return Record(name, "pairs", prompt, answers)
    texts = [as_text(chosen, "chosen"), as_text(rejected, "rejected")]
    cut = os.path.commonprefix(texts).rfind(" ")  # noqa: RUF071
    if cut <= 0:
        raise RowError("the pair has no prompt. Add a 'prompt' column, or map yours with --data.columns prompt=YOURS.")
    answers = [as_turns("assistant", text[cut:], "chosen") for text in texts]
    return Record(name, "pairs", as_turns("user", texts[0][:cut], "chosen"), answers, verbatim=True)


def _steps(prompt: list[Message], row: dict[str, Any]) -> Record:
    steps = [as_text(step, "completions") for step in as_list(row["completions"], "completions")]
    labels = [as_label(label, "labels") for label in as_list(row["labels"], "labels")]
    if len(steps) != len(labels) or not all(map(str.strip, steps)):
        raise RowError(f"the row has {len(steps)} steps and {len(labels)} labels. Give each step text and one label.")
    answer = [{"role": "assistant", "content": STEP_SEPARATOR.join(steps)}]
    return Record("stepwise labels", "steps", prompt, [answer], labels=labels, steps=steps)
