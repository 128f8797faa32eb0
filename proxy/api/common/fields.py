"""What the protocols have in common: sampling, past arguments, formats, logprobs and skipped parts."""

import json
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import (
    AliasChoices,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from proxy.api.http.bodies import LenientModel, load_json, refuse, validated
from proxy.api.http.failures import Json
from proxy.core.events import Repair, RepairKind, skipped_input
from proxy.core.request import AnswerSchema, Request, Sampling
from proxy.core.schema.defects import cached_defects
from proxy.turn.events import TokenLogprob


class Skips:
    """The reports of what was skipped in one request. They are sent with its answer.

    We skip a part, and do not refuse it, where the answer is still useful without it. That matters
    most in the history, which a client sends again and again, so that one refusal would end the
    conversation for good. Each `where` is the part's place in the request, such as `tools[2]`.
    """

    def __init__(self) -> None:
        self.repairs: list[Repair] = []

    def tool(self, where: str, kind: object, why: str = "does not exist here") -> None:
        self._add(RepairKind.SKIPPED_TOOL, f"{where}: the tool {_quoted(kind)} {why}")

    def edit(self, where: str, kind: object) -> None:
        self._add(RepairKind.SKIPPED_EDIT, f"{where}: {_quoted(kind)} was not run")

    def input(self, where: str, kind: object) -> None:
        self.repairs.append(skipped_input(where, kind))

    def field(self, where: str, why: str) -> None:
        self._add(RepairKind.SKIPPED_FIELD, f"{where} has no effect: {why}")

    def _add(self, kind: RepairKind, detail: str) -> None:
        self.repairs.append(Repair(kind, detail))


def _quoted(kind: object) -> str:
    """The client chose it, so it may be anything."""
    return repr(str(kind)[:60])


Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
Objects = list[dict[str, Any]]
Stop = Annotated[str, Field(max_length=1024)]
Stops = Annotated[list[Stop], Field(max_length=64)]

_T = TypeVar("_T")
_BOOLEANS = {"true": True, "false": False}
_UNSUPPORTED_SAMPLERS = (
    *("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a", "top_n_sigma"),
    *("min_tokens", "ignore_eos", "stop_token_ids", "use_beam_search"),
    *("bad_words", "allowed_token_ids"),
)
"""Fields of other servers. To ignore one would change the answer, so they are refused."""
_UNSUPPORTED_CONSTRAINTS = (
    *("grammar", "json_schema", "structured_outputs", "regex", "ebnf"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)


class Thinking(LenientModel):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: int | None = Field(None, ge=0)

    @property
    def is_on(self) -> bool:
        return self.type in ("enabled", "adaptive")


class SamplingFields(LenientModel):
    """The sampling parameters, under the names that every protocol gives them."""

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
        given = self.model_dump(include=set(Sampling.__dataclass_fields__))
        # As in llama-server, a seed of -1 asks for a random one.
        return replace(Sampling(**given), seed=None if self.seed == -1 else self.seed)


class SamplingBody(SamplingFields):
    """The fields that the bodies of OpenAI's and Anthropic's protocols all have."""

    model: str | None = None
    stream: bool | None = None
    cache_salt: str | None = None

    def sampling(self) -> Sampling:
        self.refuse_fields(dict.fromkeys(_UNSUPPORTED_SAMPLERS, ""))
        self.refuse_fields(
            dict.fromkeys(_UNSUPPORTED_CONSTRAINTS, "use a JSON schema as the response format")
        )
        # For these the neutral value is 1, not 0.
        for name in ("typical_p", "tfs_z", "length_penalty", "best_of"):
            if (self.model_extra or {}).get(name) not in (None, 1):
                refuse(name, "is not supported")
        return super().sampling()


class ReasoningFields(LenientModel):
    """What clients of other servers add to any protocol's body, to steer the reasoning."""

    enable_thinking: bool | None = None
    think: bool | Effort | None = None
    reasoning_effort: Effort | None = None
    reasoning_budget: int | None = Field(
        None,
        ge=-1,
        validation_alias=AliasChoices(
            "reasoning_budget", "thinking_budget", "thinking_budget_tokens", "thinking_token_budget"
        ),
    )
    chat_template_kwargs: dict[str, Any] | None = None

    @field_validator("think", mode="wrap")
    @classmethod
    def _switch_or_level(cls, value: object, check: ValidatorFunctionWrapHandler) -> Any:
        try:
            return None if value == "" else check(value)
        except ValidationError:
            refuse("think", f"must be true, false or a level: {', '.join(get_args(Effort))}")

    def with_reasoning(self, request: Request) -> Request:
        """`request` holds what the protocol's own fields ask for, which these override."""
        level, switch = (self.think, None) if isinstance(self.think, str) else (None, self.think)
        request = replace(
            request,
            thinking=first_given(self.enable_thinking, switch, request.thinking),
            reasoning_budget=first_given(self.reasoning_budget, request.reasoning_budget),
            template_kwargs={
                # To a template, the text "false" is true.
                name: _BOOLEANS.get(value.lower(), value) if isinstance(value, str) else value
                for name, value in (self.chat_template_kwargs or {}).items()
            },
        )
        effort = self.reasoning_effort or level or request.effort
        if not effort:
            return request
        # An effort also turns thinking on, and "none" turns it off, unless there is a switch.
        thinking = first_given(request.thinking, effort != "none")
        return replace(request, thinking=thinking, effort=None if effort == "none" else effort)


def first_given(*values: _T | None) -> _T | None:
    return next((value for value in values if value is not None), None)


def with_verbosity(request: Request, verbosity: Verbosity | None) -> Request:
    """Local models have no such control, so we ask for it in an added system message."""
    styles = {"low": "Keep your answers short.", "high": "Answer in detail."}
    return replace(request, style=styles.get(verbosity or "", ""))


def with_prefill(request: Request, param: str) -> Request:
    """`request`, with its last message as the start of the answer. `param` is what asked for that."""
    *history, last = request.messages
    content = last.content.lstrip()
    # Reasoning alone would be continued, which a request that has turned thinking off cannot want.
    reasoning = last.reasoning if content or request.thinking is not False else ""
    if content and (request.answer_schema or request.tool_choice == "required"):
        refuse(param, "cannot ask for a prefill when a tool or a format is demanded")
    return replace(request, messages=tuple(history), prefill=content, prefill_reasoning=reasoning)


def past_arguments(arguments: Any) -> dict[str, Any]:
    """The arguments of a call in the history, as an object.

    They may be an object, its JSON text, or that text encoded once more. Anything else is wrapped
    and not refused: the client sends its history with every request, so one bad call in it would
    end the conversation for good.
    """
    value = arguments
    for _ in range(2):
        if isinstance(value, str):
            try:
                value = load_json(value) if value.strip() else None
            except ValueError:
                break
    if value in (None, "", []) or isinstance(value, dict):  # PHP and Lua write `{}` as `[]`
        return value or {}
    return {"unparsed_arguments": arguments}


class _Format(LenientModel):
    type: Literal["text", "json_object", "json_schema"]
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None
    description: str | None = None


def guaranteed(schema: dict[str, Any]) -> AnswerSchema:
    """For an API with no `strict` field, whose clients count on a valid answer. It refuses no schema."""
    return AnswerSchema(schema, strict=not cached_defects(json.dumps(schema)))


def flat_format(wanted: Json) -> Json:
    """A response format. Chat Completions nests its fields in `json_schema`; the others do not."""
    inner = wanted.get("json_schema")
    return (inner if isinstance(inner, dict) else {}) | wanted


def answer_schema(wanted: dict[str, Any] | None, where: str) -> AnswerSchema | None:
    if not wanted:
        return None
    format = validated(flat_format(wanted), _Format, where)
    if format.type == "json_schema" and format.schema_ is None:
        refuse(where, "is of type json_schema and has no schema")
    schema = {"type": "object"} if format.schema_ is None else format.schema_
    if format.description:
        descriptions = dict.fromkeys((format.description, str(schema.get("description") or "")))
        schema = schema | {"description": "\n".join(descriptions).strip()}
    return None if format.type == "text" else AnswerSchema(schema, bool(format.strict))


def logprob_entry(scored: TokenLogprob) -> Json:
    others = [_token(*alternative) for alternative in scored.alternatives]
    return _token(scored.piece, scored.logprob) | {"top_logprobs": others}


def _token(piece: bytes, logprob: float) -> Json:
    return {"token": piece.decode(errors="replace"), "logprob": logprob, "bytes": list(piece)}
