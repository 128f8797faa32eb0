"""What the protocols have in common: sampling, content parts, past arguments and formats."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from proxy.api.http.bodies import LenientModel, load_json, refuse, validated
from proxy.core.request import AnswerSchema, Message, Request, Sampling, leading_system

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
Objects = list[dict[str, Any]]
Stop = Annotated[str, Field(max_length=1024)]
Stops = Annotated[list[Stop], Field(max_length=64)]

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
_OTHER_SAMPLERS = (
    *("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a", "top_n_sigma"),
    *("min_tokens", "ignore_eos", "stop_token_ids", "use_beam_search"),
    *("bad_words", "allowed_token_ids"),
)
_OTHER_CONSTRAINTS = (
    *("grammar", "json_schema", "structured_outputs", "regex", "ebnf"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)


class Thinking(LenientModel):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: int | None = Field(None, ge=0)


class Sampled(LenientModel):
    model: str | None = None
    stream: bool | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repeat_penalty: float | None = Field(
        None, ge=0.01, le=100, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty")
    )
    repeat_last_n: int | None = Field(None, ge=-1, le=1 << 30)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: int | None = None

    def sampling(self) -> Sampling:
        self.refuse(dict.fromkeys(_OTHER_SAMPLERS, ""))
        self.refuse(dict.fromkeys(_OTHER_CONSTRAINTS, "use a JSON schema as the response format"))
        for name in ("typical_p", "tfs_z", "length_penalty", "best_of"):
            if (self.model_extra or {}).get(name) not in (None, 1):
                refuse(name, "is not supported")
        said = self.model_dump(include=set(Sampling.__dataclass_fields__))
        return replace(Sampling(**said), seed=None if self.seed == -1 else self.seed)


def with_effort(request: Request, effort: Effort | None) -> Request:
    if effort is None:
        return request
    thinking = effort != "none" if request.thinking is None else request.thinking
    return replace(request, thinking=thinking, effort=None if effort == "none" else effort)


def with_verbosity(request: Request, verbosity: Verbosity | None) -> Request:
    """No local model has such a control, so it is asked in words."""
    wish = {"low": "Keep your answers short.", "high": "Answer in detail."}.get(verbosity or "")
    if not wish:
        return request
    messages = request.messages
    lead = leading_system(messages)
    return replace(request, messages=(*messages[:lead], Message("system", wish), *messages[lead:]))


def text_of(
    content: str | Objects | None, where: str, *, from_tool: bool = False, first: int = 0
) -> str:
    """A list of parts as one text. What is not text is refused, or noted in a tool's result."""
    if not isinstance(content, list):
        return content or ""
    texts = []
    for index, part in enumerate(content, first):
        kind = str(part.get("type", "text"))
        text = part.get("refusal" if kind == "refusal" else "text")
        name = "image" if "image" in kind else "audio" if "audio" in kind else kind[:40]
        if kind in _TEXT_PARTS and isinstance(text, str):
            texts.append(text)
        elif kind in _TEXT_PARTS:
            refuse(f"{where}[{index}].text", "must be a string")
        elif from_tool:
            texts.append(f"[{name} left out: this model reads only text]")
        else:
            refuse(
                f"{where}[{index}]",
                f"is of type {kind[:40]!r}: {name} input is not supported, only text",
            )
    return "\n".join(texts)


def past_arguments(arguments: Any) -> dict[str, Any]:
    """Whatever a client sends back as arguments, as an object: one bad turn ends no conversation."""
    value = arguments
    for _ in range(2):
        if isinstance(value, str):
            try:
                value = load_json(value) if value.strip() else None
            except ValueError:
                break
    if value is None or isinstance(value, dict):
        return value or {}
    return {"unparsed_arguments": arguments}


class _Format(LenientModel):
    type: Literal["text", "json_object", "json_schema"]
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


def answer_schema(wanted: dict[str, Any] | None, where: str) -> AnswerSchema | None:
    if not wanted:
        return None
    inner = wanted.get("json_schema")
    format = validated((inner if isinstance(inner, dict) else {}) | wanted, _Format, where)
    if format.type == "json_schema" and format.schema_ is None:
        refuse(where, "is of type json_schema and has no schema")
    schema = {"type": "object"} if format.schema_ is None else format.schema_
    return None if format.type == "text" else AnswerSchema(schema, bool(format.strict))
