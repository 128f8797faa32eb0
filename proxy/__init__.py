"""Tool calls from a local model's raw text. Only the names exported here are a public API."""

from proxy.core.errors import ProxyError
from proxy.core.events import ArgumentsDelta, CallStart, Event, Reasoning, Repair, Text, ToolCall
from proxy.parsing import Parser

__all__ = [
    "ArgumentsDelta",
    "CallStart",
    "Event",
    "Parser",
    "ProxyError",
    "Reasoning",
    "Repair",
    "Text",
    "ToolCall",
]
