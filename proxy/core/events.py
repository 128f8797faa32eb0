"""What a parser makes of a model's text, in the order in which the model wrote it."""

import json
from dataclasses import dataclass
from typing import Any, Literal

FinishReason = Literal["stop", "length"]


@dataclass(slots=True)
class Text:
    """A piece of the answer."""

    text: str


@dataclass(slots=True)
class Reasoning:
    """A piece of the model's reasoning."""

    text: str


@dataclass(slots=True)
class ToolCall:
    """A whole call. `arguments_json` is a JSON object in which numbers keep their spelling."""

    name: str
    arguments_json: str

    @property
    def arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = json.loads(self.arguments_json)
        return arguments


@dataclass(slots=True)
class CallStart:
    """Only when arguments are streamed: a call has begun. A `ToolCall` follows if it ends."""

    name: str


@dataclass(slots=True)
class ArgumentsDelta:
    """Only when arguments are streamed: more JSON of the call that began last."""

    text: str


@dataclass(slots=True)
class Repair:
    """Something that was mended, dropped or overruled on the way to the client."""

    kind: str
    detail: str


Event = Text | Reasoning | ToolCall | CallStart | ArgumentsDelta | Repair
