"""The bodies of OpenAI's requests, and its errors. A field that is not listed here is refused, unless it is empty."""

import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

MAX_BODY_BYTES = 2**25
MAX_CHOICES = 128  # in one request: `n` times its prompts
MAX_MESSAGES = 20_000
MAX_TOP_LOGPROBS = 20


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(status, "invalid_request_error")
        error = {"message": message, "type": "server_error" if status >= 500 else kind, "param": param, "code": code}
        self.status, self.body = status, {"error": error}


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_empty_fields(cls, given: Any) -> Any:
        """Clients send null for "not set", and echo an answer with all of its empty fields."""
        if not isinstance(given, dict):
            return given
        return {k: x for k, x in given.items() if x is not None and (k in cls.model_fields or x not in ([], {}, ""))}


class TextPart(_Object):
    type: Literal["text"]
    text: str


class ImageUrl(_Object):
    url: str
    detail: Literal["auto", "low", "high"] = "auto"  # The model's processor decides the resolution.


class ImagePart(_Object):
    type: Literal["image_url"]
    image_url: ImageUrl


class CalledFunction(_Object):
    name: str
    arguments: str | dict[str, Any] = "{}"
    parsed_arguments: Any = None  # what openai's streaming helper adds


class ToolCall(_Object):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int = 0


class ChatMessage(_Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[TextPart | ImagePart, Field(discriminator="type")]] = ""
    name: str = ""
    tool_calls: list[ToolCall] = []
    tool_call_id: str = ""
    reasoning_content: str = ""
    reasoning: str = ""


class Function(_Object):
    name: str = Field(pattern=r"^[\w.-]+$")
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False  # Nothing constrains the decoding, so this is only shown to the model.


class Tool(_Object):
    type: Literal["function"]
    function: Function


class StreamOptions(_Object):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class ResponseFormat(_Object):
    type: Literal["text"]


class _Request(_Object):
    model: str = ""
    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1)  # as in vLLM and llama.cpp
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    stop: Annotated[str, Field(max_length=256)] | list[Annotated[str, Field(max_length=256)]] = []
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False  # as in vLLM
    # These are about OpenAI's accounts and storage, and have no bearing on an answer.
    user: str = ""
    metadata: dict[str, Any] = {}
    store: bool = False
    service_tier: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""

    @property
    def stop_texts(self) -> tuple[str, ...]:
        if len(texts := [self.stop] if isinstance(self.stop, str) else self.stop) > 16:
            raise ApiError(400, "Give at most 16 stop strings.", "stop")
        return tuple(filter(None, texts))


class ChatRequest(_Request):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: list[Tool] = Field([], max_length=512)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat | None = None
    reasoning_effort: str = ""
    chat_template_kwargs: dict[str, Any] = {}  # as in vLLM and llama.cpp


class CompletionRequest(_Request):
    prompt: str | list[int] | list[str] | list[list[int]]
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    return_tokens_as_token_ids: bool = False  # as in vLLM
    best_of: Literal[1] = 1


R = TypeVar("R", bound=_Request)


def read_request(kind: type[R], body: bytes) -> tuple[R, dict[str, Any]]:
    """The request, and its JSON as it was sent."""
    try:
        # pydantic's own parser refuses deep nesting and half a surrogate pair, which Python's lets through.
        return kind.model_validate_json(body), json.loads(body)
    except ValidationError as errors:
        error = max(errors.errors(include_input=False)[:20], key=lambda x: len(x["loc"]))
        param = ".".join(map(str, error["loc"]))[:200]
        problem = "This server does not support it" if error["type"] == "extra_forbidden" else error["msg"][:300]
        raise ApiError(400, f"{param or 'The body'}: {problem}.", param or None) from None
