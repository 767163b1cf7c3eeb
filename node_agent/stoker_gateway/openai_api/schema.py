"""The request fields that are honoured, with their bounds. Null means the same as absent."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from stoker_core.protocol import MAX_LOGIT_BIASES, MAX_TOP_LOGPROBS

MAX_MESSAGES = 10_000
MAX_STOP_STRINGS = 32
MAX_STOP_CHARS = 256
MAX_MODEL_NAME_CHARS = 512
MAX_CHOICES = 32
MAX_TOOLS = 512
MAX_CALLS = 20_000  # in all messages
MAX_IMAGES = 64
SMALLEST_FLOAT32 = 2.0**-126  # workers sample in float32, where anything less is denormal or zero
_LARGEST_INT32 = 2**31 - 1

TokenId = Annotated[int, Meta(ge=0, le=_LARGEST_INT32)]
TokenCount = Annotated[int, Meta(ge=1, le=_LARGEST_INT32)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
AlternativeCount = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
StopString = Annotated[str, Meta(max_length=MAX_STOP_CHARS)]


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchemaFormat(Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None


class CommonBody(Struct, kw_only=True):
    model: Annotated[str, Meta(max_length=MAX_MODEL_NAME_CHARS)]
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=_LARGEST_INT32)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    min_tokens: Annotated[int, Meta(ge=0, le=_LARGEST_INT32)] | None = None
    logit_bias: Annotated[dict[TokenId, Bias], Meta(max_length=MAX_LOGIT_BIASES)] | None = None
    response_format: ResponseFormat | None = None
    options: Any = None  # Workers AI's. Other clients send other things under this name


class ImageSource(Struct):
    url: str
    detail: str | None = None


class ContentPart(Struct):
    type: Annotated[str, Meta(max_length=64)]
    text: str | None = None
    refusal: str | None = None
    image_url: ImageSource | str | None = None


class CalledFunction(Struct):
    name: Annotated[str, Meta(min_length=1)]
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct):
    function: CalledFunction
    id: str | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # the same, from some clients; others send an object
    tool_calls: Annotated[list[ToolCall], Meta(max_length=MAX_TOOLS)] | None = None
    tool_call_id: str | None = None
    # Read only to be refused.
    function_call: dict[str, Any] | None = None
    audio: dict[str, Any] | None = None


class ToolEntry(Struct):
    type: Annotated[str, Meta(max_length=64)] | None = None
    function: dict[str, Any] | None = None  # not a struct: templates print it, in the client's order


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: Annotated[list[ToolEntry], Meta(min_length=1, max_length=MAX_TOOLS)]


class ToolChoice(ToolEntry):
    allowed_tools: AllowedTools | None = None


class ChatBody(CommonBody, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    logprobs: bool | None = None
    top_logprobs: AlternativeCount | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    tools: Annotated[list[ToolEntry], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    thinking: Any = None  # Moonshot's `{"type": "disabled"}`


class CompletionBody(CommonBody, kw_only=True):
    prompt: str | list[TokenId | str | list[TokenId]]
    logprobs: AlternativeCount | None = None
