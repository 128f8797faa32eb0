"""A turn with a call, and a client that sends it back in its own way."""

import json

from tests.serving import HELLO

PROPERTIES = {
    "path": {"type": "string"},
    "all": {"type": "boolean", "default": False},
    "line": {"anyOf": [{"type": "number"}, {"type": "null"}]},
    "edits": {"type": "array", "items": {"$ref": "#/$defs/edit"}},
}
DEFINITIONS = {"edit": {"properties": {"count": {"default": 1}}}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "$defs": DEFINITIONS}
EDIT = {"type": "function", "function": {"name": "edit", "parameters": SCHEMA}}
OWN = '<think>Mend it.</think><tool_call>{"name":"edit","arguments":{"path":"a.py"}}</tool_call>'


def called(served):
    return served.chat(tools=[EDIT])["message"]


def next_prompt(served, message, arguments=None, before=HELLO, **fields):
    """The client drops the reasoning, and writes the arguments in its own way."""
    (call,) = message["tool_calls"]
    if arguments:
        call = call | {"function": {"name": "edit", "arguments": json.dumps(arguments)}}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "ok"}
    history = [*before, {"role": "assistant", "tool_calls": [call]}, result]
    body = {"messages": history, "tools": [EDIT]} | fields
    return served.post("/apply-template", json=body).json()["prompt"]
