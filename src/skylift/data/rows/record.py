"""What a row says, whatever its schema."""

from dataclasses import dataclass, field
from typing import Any, Literal

from skylift.data.readers.row import Passage
from skylift.data.rows.messages import Message

Kind = Literal["documents", "captions", "chats", "pairs", "labelled", "steps", "prompts"]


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
    column: str = ""  # of a row that is read as a prompt: the one that holds its chat or its question
    verbatim: bool = False  # the text already has its role markers, and takes no template
    cut_off: bool = False  # generation stopped before the last answer had ended
    doubtful_label: str = ""  # the column of a label such as N, which may be one of many classes
    depends_on_view: bool = False  # it is a chat to a method that imitates, and a pair to any other
    unused: set[str] = field(default_factory=set)  # the filled fields that were not read, as the row spells them
    notes: set[str] = field(default_factory=set)  # see `Encoded.notes`
