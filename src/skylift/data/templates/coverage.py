"""Checking that what a chat holds reaches its rendered text. Templates skip what they do not know, in silence.

What a trained turn cannot do without is an error, and the rest is returned as warnings. Templates also escape, trim and
split text, so a text that is not found as it stands is replaced by a mark, and the chat is rendered again.
"""

from collections.abc import Callable, Container

from skylift.data.media.markers import as_parts
from skylift.data.rows.messages import Message
from skylift.data.templates.template import MARK
from skylift.errors import RowError

Render = Callable[..., str]  # `Template.render`, with the row's tools and variables
_FIX = "Use a model whose template supports that, or supply one with --data.chat-template."


def turn_number(messages: list[Message], index: int) -> int:
    """As the row counts it, from 1. Splitting parallel tool calls moves the turns that follow."""
    return messages[index].get("turn", index + 1)


def _reasoning(message: Message) -> str:
    """The reasoning, whether it has a field of its own or is written into the text as DeepSeek-R1 does."""
    inline = message["content"].rpartition("</think>")[0].rpartition("<think>")[2]
    return message.get("reasoning_content", inline).strip()


def _has_text(message: Message) -> bool:
    """A turn may be nothing but media. A template for speech recognition takes no other user turn."""
    return any(part.get("text", "").strip() for part in as_parts(message["content"], message.get("media") or []))


def _missing(texts: dict[int, str], rendered: str) -> list[int]:
    """The keys of the texts that `rendered` does not hold, in their order."""
    missing, at = [], 0
    for key, text in texts.items():
        if (found := rendered.find(text.strip(), at)) < 0:
            missing.append(key)
        else:
            at = found + len(text.strip())
    return missing


def _dropped(render: Render, messages: list[Message], indices: list[int], field: str, generate: bool) -> list[int]:
    """Those of `indices` whose `field` the template does not write at all."""
    if not indices:
        return []
    marked = list(messages)
    for index in indices:
        marked[index] = marked[index] | {field: f"{MARK}{index}{MARK}"}
    written = set(render(marked, generate).split(MARK))
    return [index for index in indices if str(index) not in written]


def _dropped_calls(render: Render, messages: list[Message], indices: list[int], generate: bool) -> list[str]:
    """The tools whose calls, in the turns `indices`, the template does not write with their arguments."""
    marked, names = list(messages), list[str]()
    for index in indices:
        calls = []
        for call in messages[index]["tool_calls"]:
            calls.append(call | {"function": call["function"] | {"arguments": {"key": f"{MARK}{len(names)}{MARK}"}}})
            names.append(call["function"]["name"])
        marked[index] = marked[index] | {"tool_calls": calls}
    written = set(render(marked, generate).split(MARK)) if names else set()
    return [name for number, name in enumerate(names) if str(number) not in written]


def _unused_names(messages: list[Message], text: str) -> set[str]:
    names = {x["name"] for x in messages if "name" in x}
    is_dropped = any(name not in text for name in names)
    return {"the chat template leaves out a turn's 'name', so it is unused."} if is_dropped else set()


def check_answer(render: Render, messages: list[Message], text: str) -> set[str]:
    """`text` is what the last of `messages` is trained as."""
    message, last = messages[-1], len(messages) - 1
    for call in message.get("tool_calls", ()):
        if call["function"]["name"] not in text:
            raise RowError(f"the chat template drops the call of the tool {call['function']['name']}. {_FIX}")
    if message["content"].strip() not in text and _dropped(render, messages, [last], "content", False):
        raise RowError(f"the chat template drops the text of assistant turn {turn_number(messages, last)}. {_FIX}")
    notes = _unused_names([message], text)
    if "tool_calls" in message and _dropped_calls(render, messages, [last], False):
        notes.add("the chat template leaves out a tool call or its arguments, so that is not trained.")
    if _reasoning(message) not in text:
        notes.add("the chat template leaves out the reasoning, so it is not trained.")
    return notes


def check_context(
    render: Render, context: list[Message], tools: list[object], text: str, trained: Container[int]
) -> set[str]:
    """`text` starts with the rendering of `context`, whose turns `trained` are checked as answers."""
    if tools and render(context, True) == render(context, True, tools=None):
        raise RowError(f"the row has tools, and the chat template drops them. {_FIX}")
    own = {index: message for index, message in enumerate(context) if index not in trained}
    notes = _unused_names(list(own.values()), text)
    texts = {index: x["content"] for index, x in own.items() if _has_text(x)}
    for index in _dropped(render, context, _missing(texts, text), "content", True):
        if (role := context[index]["role"]) != "assistant":
            raise RowError(f"the chat template drops the {role} turn (turn {turn_number(context, index)}). {_FIX}")
        notes.add("the chat template leaves out the content of an assistant turn that is only context.")
    if _dropped_calls(render, context, [index for index, x in own.items() if "tool_calls" in x], True):
        notes.add("the chat template leaves out the tool_calls of a turn that is only context.")
    if _missing({index: _reasoning(x) for index, x in own.items()}, text):
        notes.add("the chat template leaves out the reasoning of a turn that is only context.")
    return notes


def check_trailing(messages: list[Message], text: str) -> set[str]:
    """`messages` follow the last trained turn, and `text` is what follows it in the sample."""
    texts = [text for x in messages for text in (_reasoning(x), x["content"])]
    texts += [call["function"]["name"] for x in messages for call in x.get("tool_calls", ())]
    is_dropped = any(each.strip() not in text for each in texts)
    return {"turns follow the last answer that is trained. They are unused."} if is_dropped else set()


def loses_context(context: list[Message], prompt: str, text: str) -> bool:
    """Whether `text` lacks a system, user or tool turn that `prompt` has."""
    others = (x["content"].strip() for x in context if x["role"] != "assistant")
    return any(each not in text and each in prompt for each in others)
