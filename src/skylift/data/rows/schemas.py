"""Recognising a row's schema from its columns, and parsing it into a `Record`."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from skylift.data.media import markers
from skylift.data.readers.row import Passage
from skylift.data.rows import columns, pairs, shapes
from skylift.data.rows.fields import Fields
from skylift.data.rows.messages import Message, as_turns, is_turns
from skylift.data.rows.prompts import Prompt, prompt_column, read_prompt, system_turns, take_media
from skylift.data.rows.record import Record
from skylift.data.rows.tool_calls import tool_list
from skylift.data.rows.values import as_label, as_list, as_structure, as_text, as_word, structure_or_text
from skylift.errors import RowError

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


def parse(values: Any, mapping: dict[str, str] | None = None, imitates: bool = False) -> Record:
    """`mapping` is --data.columns. For a method that `imitates`, a chat with a rejected answer beside it is a chat."""
    record, row = _read(values, mapping or {}, imitates)
    return _account(record, row)


def as_prompt(values: Any, mapping: dict[str, str] | None = None) -> Record:
    """The row up to its final answer, if it has one. That answer becomes the ground truth that rewards compare with."""
    row = next(_readings(values, mapping or {}))
    if not (column := prompt_column(row)):
        whole, row = _read(values, mapping or {})
        if not whole.prompt or whole.kind == "captions":
            raise RowError("the row has no prompt. Map yours with --data.columns prompt=YOURS.")
        return _account(Record(whole.schema, "prompts", whole.prompt, [], whole.tools, whole.template_kwargs), row)
    prompt = read_prompt(row, column)
    record = Record(f"{prompt.schema}, as prompts", "prompts", prompt.turns, tools=prompt.tools, column=column)
    truth_column = row.filled(*shapes.TRUTHS) or row.first(*shapes.TRUTHS)
    answer = []
    while record.prompt and record.prompt[-1]["role"] == "assistant":  # or the model would be shown the solution
        answer.append(record.prompt.pop()["content"])
    record.ground_truth = _ground_truth(row, truth_column) if truth_column else next(iter(answer), None)
    if truth_column and column == "prompt" and any(answer):  # rewards are given every other column whole
        row.notes.add(f"the answer that ends {row.spelling(column)!r} is unused, because the model is to write it.")
    if not any(turn["content"].strip() for turn in record.prompt) and not any(take_media(row).values()):
        raise RowError("the row's prompt is empty. Fill it, or remove the row.")
    _add_context(record, row)
    return _account(record, row)


def _readings(values: Any, mapping: dict[str, str]) -> Iterator[Fields]:
    """The ways to look at a row, from the likeliest on."""
    keys, mapped = columns.standard_keys(values, mapping)
    # A table that mixes schemas fills the other schemas' columns with nulls.
    not_null = {name: key for name, key in keys.items() if values[key] is not None}
    if mapped & not_null.keys():  # where the answer that the user has named is missing, no other stands in for it
        not_null |= {name: keys[name] for name in mapped.intersection(shapes.ANSWERS)}
    yield Fields(values, not_null, mapped)
    if len(not_null) < len(keys):
        yield Fields(values, keys, mapped)
    if mapped:  # the columns that the user has named do not make a whole row
        yield Fields(values, not_null)


def _read(values: Any, mapping: dict[str, str], imitates: bool = False) -> tuple[Record, Fields]:
    found = None
    for row in _readings(values, mapping):
        if (record := _recognise(row, imitates)) and (not found or record.kind != "prompts"):
            found = record, row
            if record.kind != "prompts":
                break
    if found is None:
        names = ", ".join(columns.renamed(values, mapping)) or "(none)"
        raise RowError(
            f"no known schema has the columns {names}. Add what is missing, or map your names "
            "with --data.columns, as in prompt=YOURS completion=YOURS, messages=YOURS or text=YOURS."
        )
    record, row = found
    if not record.passage:
        _add_context(record, row)
    elif any((media := take_media(row)).values()):
        record = Record("captions", "captions", [{"role": "user", "content": record.passage.text}])
        markers.bind(record.prompt, media)
    return record, row


def _account(record: Record, row: Fields) -> Record:
    """Give the record the names of the filled fields that it was not made from."""
    turns = list(chain(record.prompt, *record.answers))
    for name in (*shapes.QUESTIONS, *shapes.TRUTHS):  # many data sets repeat a turn in a column of its own
        if isinstance(text := row.peek(name), str) and any(text == turn["content"] for turn in turns):
            row.take(name)
    unused = row.unused()
    if record.kind == "prompts":  # rewards are given the columns, but for these two, whose names they use otherwise
        of_prompts = (*shapes.ADDITIONS, "instruction", "history", *shapes.SYSTEMS)
        for name in unused & {row.spelling(x) for x in row.names() if x in of_prompts or columns.media_column_for(x)}:
            row.notes.add(f"{name!r} is given to rewards, but is not in the prompt. Map it with --data.columns.")
        unused &= {"prompt", "completion"}
    record.unused, record.notes = unused | row.unused_inside(), row.notes
    return record


def _add_context(record: Record, row: Fields) -> None:
    record.template_kwargs = as_structure(row.take("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(record.template_kwargs, dict):
        raise RowError("'chat_template_kwargs' is not an object. Write it as {\"enable_thinking\": false}.")
    record.prompt[:0] = system_turns(row, record.prompt or next(iter(record.answers), []))
    answers = [turn for answer in record.answers for turn in answer]
    record.tools = record.tools or tool_list(row)
    if record.tools and _lists_tools(record.prompt or answers, record.tools):
        record.tools = []
        row.notes.add("the system turn lists the tools already, so the column of tools is unused.")
    markers.bind(record.prompt + answers * (record.kind == "chats"), take_media(row))
    if record.kind != "chats" and any("media" in turn for turn in answers):
        raise RowError("an answer that is compared or labelled has media. Move them to the prompt.")


def _lists_tools(turns: list[Message], tools: list[dict[str, Any]]) -> bool:
    """Hermes's rows have the tools both in a column and in the system turn. The template would list them again."""
    text = turns[0]["content"] if turns and turns[0]["role"] == "system" else ""
    listed = text.partition("<tools>")[2].rpartition("</tools>")[0]
    functions = (tool["function"] for tool in tools)
    return bool(listed) and all(isinstance(each, dict) and str(each.get("name")) in listed for each in functions)


def _recognise(row: Fields, imitates: bool) -> Record | None:
    if "text" in row.mapped and row.peek("text") is not None:
        return _document(row)
    if both := pairs.pair_columns(row):
        return pairs.from_columns(row, *both)
    column, answer = prompt_column(row), row.first(*shapes.ANSWERS)
    if ("chosen" in row) != ("rejected" in row) and answer not in row.mapped:
        return None
    truth = row.first("reward_model", "ground_truth", "solution")
    if not column or not (column in shapes.CHATS or answer or truth or "completions" in row):
        if document := _document(row):
            return document
        is_prompt = column == "prompt" and {*row.names()} <= {column, *columns.MEDIA}
        return Record("RL prompts", "prompts", read_prompt(row, column).turns) if is_prompt else None
    prompt = read_prompt(row, column)
    if record := pairs.from_completions(row, prompt) if answer not in row.mapped else None:
        return record
    if column in shapes.CHATS and answer not in row.mapped:
        awaits_answer = prompt.turns and prompt.turns[-1]["role"] != "assistant"
        answer = answer if awaits_answer and _is_answer(row.peek(answer)) else ""
    if isinstance(two := row.peek(answer), list) and len(two) == 2 and all(isinstance(text, str) for text in two):
        return pairs.pair(prompt, [[{"role": "assistant", "content": as_text(x, answer)}] for x in row.take(answer)])
    if "completions" in row and "labels" in row and answer not in row.mapped:
        return _steps(prompt.turns, row)
    if answer or column in shapes.CHATS:
        record = _chat(row, prompt, answer, imitates)
        record.depends_on_view = bool(row.filled(*shapes.REJECTED_ALONE))
        return record
    schema = "veRL prompts" if truth == "reward_model" else "RL prompts"
    return Record(schema, "prompts", prompt.turns, ground_truth=_ground_truth(row, truth)) if truth else None


def _is_answer(value: Any) -> bool:
    """Beside a chat, a column of that name may as well hold a list of references or a whole API response."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(value, str | int | float) or (isinstance(first, dict) and bool(first.keys() & {"role", "from"}))


def _document(row: Fields) -> Record | None:
    name = row.first("text") or (row.first("caption") if any(take_media(row).values()) else "")
    return Record("plain text", "documents", passage=Passage(as_text(row.take(name), name))) if name else None


def _chat(row: Fields, prompt: Prompt, answer: str, imitates: bool) -> Record:
    reply = as_turns("assistant", row, answer) if answer else []
    if answer and prompt.column in shapes.CHATS:
        pairs.drop_answer(row, prompt, reply)
    turns = prompt.turns + reply
    if record := pairs.from_chat(row, prompt, turns, imitates):
        return record
    record = Record(prompt.schema, "chats", [], [turns], prompt.tools, cut_off=_is_cut_off(row))
    if name := _label_column(row, turns):
        record.schema, record.kind = f"{prompt.schema}, labelled", "labelled"
        record.prompt, record.answers, record.labels = turns[:-1], [turns[-1:]], [as_label(row.take(name), name)]
        if name == "label" and as_word(row.peek(name)) not in shapes.PLAIN_LABELS:
            record.doubtful_label = row.spelling(name)
    return record


def _label_column(row: Fields, turns: list[Message]) -> str:
    """A column named "label" often holds a topic or a class. Only a yes or a no makes the row a labelled one."""
    name = row.first("kto_tag", "label")
    word = as_word(row.peek(name))
    answer = as_word(turns[-1]["content"]).rstrip(".") if turns else ""
    # A label that says what the answer says, as N beside "No.", is the class to predict and no verdict on the answer.
    is_verdict = word in shapes.LABELS and not (answer in shapes.LABELS and answer.startswith(word))
    return name if name == "kto_tag" or word in shapes.PLAIN_LABELS or is_verdict else ""


def _is_cut_off(row: Fields) -> bool:
    known = [name for name, words in shapes.ENDINGS.items() if name in row and as_word(row.peek(name)) in words]
    return True in {shapes.ENDINGS[name][as_word(row.take(name))] for name in known}


def _ground_truth(row: Fields, name: str) -> Any:
    truth = row.take(name)
    if name == "reward_model":
        rule = as_structure(truth, name)
        if not isinstance(rule, dict) or "ground_truth" not in rule:
            raise RowError("'reward_model' has no ground_truth. Add it.")
        truth = rule["ground_truth"]
    turns = structure_or_text(truth)
    is_chat = isinstance(turns, list) and turns and isinstance(turns[-1], dict) and "content" in turns[-1]
    return turns[-1]["content"] if is_chat and (turns is truth or is_turns(turns)) else truth


def _steps(prompt: list[Message], row: Fields) -> Record:
    steps = [as_text(step, "completions") for step in as_list(row.take("completions"), "completions")]
    labels = [as_label(label, "labels") for label in as_list(row.take("labels"), "labels")]
    if len(steps) != len(labels) or not all(map(str.strip, steps)):
        raise RowError(f"the row has {len(steps)} steps and {len(labels)} labels. Give each step text and one label.")
    answer = [{"role": "assistant", "content": STEP_SEPARATOR.join(steps)}]
    return Record("stepwise labels", "steps", prompt, [answer], labels=labels, steps=steps)
