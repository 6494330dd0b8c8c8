"""What other trainers and APIs call the columns of a row, and the fields of turns, content parts and tool calls.

Where a tuple lists spellings, the first that a row has is read. Inside a column, names are in snake case, so
`tool_use` stands for Bedrock's `toolUse` too.
"""

from typing import Literal

# Columns.

# Whole chats, with the name of their schema.
CHATS = {"messages": "OpenAI messages", "conversations": "ShareGPT", "contents": "Gemini", "conversation": "ms-swift"}
# What the user asks: the name of the schema, and the columns that add to the question.
QUESTIONS = {
    "instruction": ("Alpaca", ("input", "context", "question")),
    "prompt": ("prompt/completion", ("input", "context")),
    "question": ("question/answer", ("context",)),
    "input": ("Alpaca", ("context",)),
    "query": ("query/response", ("context",)),
    "problem": ("problem/answer", ("context",)),
}
ADDITIONS = ("input", "context", "question")
# These names also have other uses, so they give way to any other prompt, and to `text`.
WEAK_PROMPTS = ("contents", "conversation", "query", "problem")
ANSWERS = ("output", "completion", "response", "answer")
TRUTHS = ("reward_model", "ground_truth", "answer", "solution", "output", "completion", "response", "reference_answer")
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
TOOLS = ("tools", "functions", "toolconfig")
PAIRS = (
    ("chosen", "rejected"),
    ("chosen_messages", "rejected_messages"),  # LLaMA-Factory
    ("preferred_output", "non_preferred_output"),  # OpenAI
    ("chosen_response", "rejected_response"),
)
REJECTED_ALONE = ("rejected_response", "rejected_messages")  # ms-swift: the row's own answer is the chosen one
# Columns that say how generation ended: for each value, whether the answer was cut off.
ENDINGS = {
    "stopped": {"false": True, "0": True, "true": False, "1": False},  # skylift generate
    "finish_reason": {"length": True, "stop": False, "tool_calls": False},  # OpenAI, vLLM
    "stop_reason": {"max_tokens": True, "end_turn": False, "stop_sequence": False, "tool_use": False},  # Anthropic
}

# Labels.

PLAIN_LABELS = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), 1.0),
    **dict.fromkeys(("false", "no", "0", "0.0"), 0.0),
}
# These may also be two of many classes, as N is beside E and C.
_VERDICTS = (
    ("y", "n"),
    ("t", "f"),
    ("+", "-"),
    ("+1", "-1"),
    ("+1.0", "-1.0"),
    ("good", "bad"),
    ("correct", "incorrect"),
    ("desirable", "undesirable"),
    ("accepted", "rejected"),
    ("preferred", "non-preferred"),
    ("thumbs_up", "thumbs_down"),
    ("👍", "👎"),
    ("是", "否"),
)
LABELS = PLAIN_LABELS | {yes: 1.0 for yes, _ in _VERDICTS} | {no: 0.0 for _, no in _VERDICTS}

# Turns.

TURN_ENVELOPES = ("data", "kwargs")  # LangChain's messages_to_dict and dumpd
ROLE_FIELDS = ("role", "from", "type")
ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "chatgpt", "ai"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython", "tool_response"), "tool"),
    **{role: role for role in ("system", "developer", "function_call", "tool_call")},
}
CALL_ROLES = ("function_call", "tool_call")  # LLaMA-Factory's and ms-swift's: the content is the call
EXCHANGE = ("human", "assistant")  # ms-swift: one object holds a question and its answer
CONTENT_FIELDS = ("content", "value", "parts", "text")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
# Flags on a turn, and the value with which each keeps it out of the loss.
LOSS_FLAGS = {
    "weight": 0.0,  # OpenAI
    "loss": 0.0,  # ms-swift
    "loss_weight": 0.0,  # LLaMA-Factory
    "train": 0.0,  # Axolotl
    "training": 0.0,
    "trainable": 0.0,
    "loss_mask": 0.0,
    "step_loss_mask": 0.0,  # slime
    "masked": 1.0,  # torchtune
}

# Content parts.

PartKind = Literal["text", "reasoning", "json", "call", "result", "file", "opaque"]
# By a part's `type` or, in Bedrock's and Gemini's parts, by its field.
PARTS: dict[str, PartKind] = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **dict.fromkeys(("thinking", "reasoning", "reasoning_content"), "reasoning"),
    **dict.fromkeys(("tool_call", "tool_use", "function_call"), "call"),
    **dict.fromkeys(("tool_result", "function_response"), "result"),
    **dict.fromkeys(("inline_data", "file_data"), "file"),
    **dict.fromkeys(("redacted_thinking", "cache_point"), "opaque"),  # nothing that a model could read
    "json": "json",
}
MEDIA_SOURCES = ("bytes", "path", "url", "uri", "file_uri")
RESULT_FIELDS = ("content", "response")

# Tool calls and tools.

ARGUMENT_FIELDS = ("arguments", "parameters", "args", "input")
CALL_ID_FIELDS = ("id", "tool_use_id")
RESULT_ID_FIELDS = ("tool_call_id", "tool_use_id")
TOOL_GROUPS = ("function_declarations",)  # Gemini
TOOL_ENVELOPES = ("tool_spec",)  # Bedrock
PARAMETER_FIELDS = ("input_schema", "parameters_json_schema")  # what templates know as `parameters`
