"""The Responses API: what a response says of its own settings and usage.

A request may leave out or shorten what a response must have in full. Each value is the one in force.
"""

from typing import Any

from proxy.api.common.fields import flat_format
from proxy.api.common.toolset import Toolset
from proxy.api.http.failures import Json
from proxy.api.responses.request import ResponsesBody
from proxy.core.request import Request, Sampling
from proxy.core.tools import read_tool
from proxy.runtime.catalog import ModelCard
from proxy.turn.events import Usage

_ECHOED = {"instructions", "previous_response_id", "max_tool_calls"}
_ECHOED |= {"prompt_cache_key", "safety_identifier"}
_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
"""What an upstream uses for a value that we do not send, and that it has not told us."""
_NEAREST_EFFORT = {"minimal": "low", "max": "xhigh"}
"""Open Responses lacks these two levels."""


def settings_of(card: ModelCard, body: ResponsesBody, request: Request, toolset: Toolset) -> Json:
    kinds = ("namespace", *{origin.kind for origin in toolset.origins.values()})
    text = body.text.model_dump(exclude_none=True) if body.text else {}
    return (
        body.model_dump(include=_ECHOED)
        | sampling_of(request.sampling.with_defaults(card.sampling))
        | {
            "model": card.name,
            "tools": [_tool(t) for t in body.tools or () if (t.get("type") or "function") in kinds],
            "tool_choice": _tool_choice(body.tool_choice or "auto"),
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "text": text | {"format": _format(text.get("format") or {"type": "text"})},
            "reasoning": _reasoning(card, body, request),
            "max_output_tokens": body.max_output_tokens or card.max_tokens,
            "top_logprobs": request.logprobs or 0,
            "truncation": "disabled",
            "store": body.store is not False,
            "background": False,
            "service_tier": "default",
            "metadata": body.metadata or {},
        }
    )


def sampling_of(sampling: Sampling) -> Json:
    values = {name: getattr(sampling, name) for name in _NEUTRAL}
    return _NEUTRAL | {name: value for name, value in values.items() if value is not None}


def usage_of(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


def _tool(declared: Json) -> Json:
    if (declared.get("type") or "function") != "function":
        return declared
    tool = read_tool(declared, "tools")
    others = {key: declared[key] for key in ("output_schema", "defer_loading") if key in declared}
    return {"type": "function", **tool.definition, "strict": tool.strict} | others


def _tool_choice(choice: Any) -> Any:
    """Clients also send it nested, as Chat Completions has it."""
    if isinstance(choice, str):
        return choice
    kind = choice.get("type") or "function"
    nested = choice.get(str(kind))
    flat = (nested if isinstance(nested, dict) else choice) | {"type": kind}
    if kind != "allowed_tools":
        return flat
    return {"mode": "auto"} | flat | {"tools": [_tool_choice(each) for each in flat["tools"]]}


def _format(wanted: Json) -> Json:
    given = flat_format(wanted)
    if given["type"] != "json_schema":
        return {"type": given["type"]}
    return {
        "type": "json_schema",
        "name": given.get("name") or "",
        "description": given.get("description"),
        "schema": given["schema"],
        "strict": bool(given.get("strict")),
    }


def _reasoning(card: ModelCard, body: ResponsesBody, request: Request) -> Json:
    thinking = card.thinks_by_default if request.thinking is None else request.thinking
    effort = "none" if thinking is False else request.effort
    summary = body.reasoning and body.reasoning.summary
    return {
        "effort": _NEAREST_EFFORT.get(effort or "", effort),
        "summary": summary if summary in ("auto", "concise", "detailed") else None,
    }
