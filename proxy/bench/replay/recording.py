"""A recorded run: a file with one request of an agent to a line."""

import json
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from proxy.api.chat import ChatBody
from proxy.api.http.bodies import load_json, validated
from proxy.api.messages.request import MessagesBody
from proxy.api.ollama.request import OllamaChatBody, OllamaGenerateBody
from proxy.api.responses.request import ResponsesBody
from proxy.api.responses.store import ResponseStore
from proxy.core.errors import InputError, RequestError
from proxy.core.request import Request
from proxy.support.client import Json
from proxy.support.files import read_json_values

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
OLLAMA: dict[str, type[OllamaChatBody | OllamaGenerateBody]] = {
    "/api/chat": OllamaChatBody,
    "/api/generate": OllamaGenerateBody,
}
PATHS = (CHAT, MESSAGES, RESPONSES, *OLLAMA)
RESTART, NEXT_DAY = "after-restart", "next-day"
"""The phases that the replay acts on. Any other is only a label."""


@dataclass(frozen=True)
class Recorded:
    """One request of a run. `request` is its `body` as our server understands it."""

    path: str
    body: Json
    request: Request
    phase: str
    begins_phase: bool

    @property
    def follows_user(self) -> bool:
        """Whether a person acted before it. Text beside a tool's result is the client's own."""
        last = takewhile(lambda m: m.role != "assistant", reversed(self.request.messages))
        roles = {message.role for message in last}
        return self.begins_phase or ("user" in roles and "tool" not in roles)


def read_run(file: Path) -> list[Recorded]:
    """All of the file is checked before any request is sent."""
    run: list[Recorded] = []
    for line, value in read_json_values(file):
        try:
            run.append(_recorded(value, run[-1].phase if run else ""))
        except (RequestError, ValueError) as error:
            raise InputError(f"{file}:{line}: {error}") from None
    if not run:
        raise InputError(f"{file} holds no request")
    return run


def _recorded(value: Any, last_phase: str) -> Recorded:
    """A line without a phase stays in that of the line before it."""
    if not isinstance(value, dict) or not isinstance(value.get("body"), dict):
        raise ValueError('each line must be an object such as {"path": "...", "body": {...}}')
    # Some clients add a query, as in /v1/messages?beta=true.
    path, phase = str(value.get("path")).partition("?")[0], value.get("phase") or last_phase
    if path not in PATHS:
        raise ValueError(f"path must be one of {', '.join(PATHS)}, not {path[:80]!r}")
    if not isinstance(phase, str):
        raise ValueError("phase must be text")
    body = load_json(json.dumps(value["body"]))
    return Recorded(path, body, _translated(path, body), phase, phase != last_phase)


def _translated(path: str, body: Json) -> Request:
    if path == CHAT:
        return validated(body, ChatBody).translated(takes_images=True)[0]
    if path == MESSAGES:
        return validated(body, MessagesBody).translated(takes_images=True, thinks_by_default=False)
    if path in OLLAMA:
        ollama = validated(body, OLLAMA[path])
        if ollama.only_loads or body.get("raw"):
            raise ValueError("a request that is raw, or only loads the model, cannot be replayed")
        return ollama.translated(takes_images=True)
    responses = validated(body, ResponsesBody)
    if responses.previous_response_id:
        raise ValueError("previous_response_id cannot be replayed; give the whole history as input")
    return responses.translated(*responses.items(ResponseStore()), takes_images=True)[0]
