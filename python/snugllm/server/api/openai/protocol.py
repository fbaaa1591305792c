"""The requests of the API: OpenAI's fields and vLLM's additions."""

from __future__ import annotations

from itertools import islice
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBytes, StrictInt, model_validator
from pydantic_core import PydanticCustomError

from snugllm.errors import RequestError
from snugllm.server.api.openai.other_fields import check_other_fields

# FailFast keeps a long list of wrong values from becoming a longer list of errors.
TokenIds = Annotated[list[Annotated[StrictInt, Field(ge=0, lt=2**31)]], Field(fail_fast=True)]
Strings = Annotated[list[str], Field(fail_fast=True)]
Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ResponseFormat(BaseModel):
    model_config = ConfigDict(extra="allow")

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: dict[str, Any] | None = None


class StructuredOutputs(BaseModel):
    model_config = ConfigDict(extra="forbid")

    json_: str | dict[str, Any] | None = Field(None, alias="json")
    regex: str | None = None
    choice: Strings | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None
    structural_tag: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _bound_errors(cls, given: Any) -> Any:
        """Of more keys than there are fields, one is unknown, and one error is enough."""
        most = len(cls.model_fields) + 1
        return dict(islice(given.items(), most)) if isinstance(given, dict) else given


class Function(BaseModel):
    model_config = ConfigDict(extra="allow")

    name: str = Field(min_length=1, max_length=256, pattern=r'^[^"\\\x00-\x1f]+$')
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function

    @model_validator(mode="before")
    @classmethod
    def _check_schema_place(cls, tool: Any) -> Any:
        """A schema under another name, or a level too high, would leave the tool with none."""
        function = tool.get("function") if isinstance(tool, dict) else None
        if isinstance(function, dict) and function.get("parameters") is None:
            for name in ("parameters", "input_schema", "inputSchema", "schema", "properties"):
                if tool.get(name) or function.get(name):
                    raise ValueError(f"has a misplaced {name!r}: write function.parameters")
        return tool


class Message(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: str
    content: str | Objects | Strings | None = None
    tool_calls: Objects | None = None

    @property
    def text(self) -> str:
        if not isinstance(self.content, list):
            return self.content or ""
        texts = (part.get("text") if isinstance(part, dict) else part for part in self.content)
        return "\n".join(text for text in texts if isinstance(text, str))


class ApiRequest(BaseModel):
    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_fields(cls, body: dict[str, Any]) -> dict[str, Any]:
        """A null means the same as a field left out."""
        given = {name: value for name, value in body.items() if value is not None}
        try:
            check_other_fields(given, cls.model_fields)
        except RequestError as error:
            context = {"param": error.param, "message": str(error)}
            raise PydanticCustomError("other_field", "{message}", context) from None
        return given


class Sampled(ApiRequest):
    """`SamplingParams` holds the ranges. A field left out takes the model's own default."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    max_completion_tokens: int | None = None
    stream: bool = False


class GenerationRequest(Sampled):
    n: int = 1
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | Strings | None = None
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    logit_bias: Annotated[dict[int, float], Field(fail_fast=True)] | None = None
    allowed_token_ids: TokenIds | None = None
    bad_words: Strings | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: TokenIds | None = None
    thinking_token_budget: StrictInt | None = None
    repetition_detection: Annotated[dict[str, int], Field(fail_fast=True)] | None = None
    use_beam_search: bool = False
    length_penalty: float = 1.0
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: Strings | None = None
    guided_grammar: str | None = None
    echo: bool = False
    stream_options: StreamOptions | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None
    priority: int = Field(0, ge=-(2**31), lt=2**31)
    cache_salt: str | None = None
    request_id: str | None = Field(None, max_length=256)


class CompletionRequest(GenerationRequest):
    prompt: str | TokenIds | Strings | Annotated[list[TokenIds], Field(fail_fast=True)]
    logprobs: int | None = None
    add_special_tokens: bool = True


class Conversation(BaseModel):
    """What the chat template is given."""

    tools: Annotated[list[Tool], Field(fail_fast=True)] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: Objects | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    media_io_kwargs: dict[str, Any] | None = None


class ChatRequest(GenerationRequest, Conversation):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    logprobs: bool = False
    top_logprobs: int | None = None
    include_reasoning: bool = True
    return_prompt_text: bool = False
    parallel_tool_calls: bool = True
    add_special_tokens: bool = False


class TranscriptionRequest(Sampled):
    file: StrictBytes
    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text"] = "json"


class TokenizeRequest(ApiRequest, Conversation):
    prompt: str | None = None
    messages: list[Message] | None = Field(None, min_length=1, fail_fast=True)
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(ApiRequest):
    tokens: TokenIds
