"""One conversation with images, as each API writes it.

A turn is a role and its parts. A part is a text, or a `File`. The role "call" is the assistant's call
to `now`, and "tool" is that call's result.
"""

import base64
from typing import NamedTuple


class File(NamedTuple):
    """`source` is the file's bytes, or a URL."""

    source: bytes | str

    @property
    def plain(self):
        is_url = isinstance(self.source, str)
        return self.source if is_url else base64.b64encode(self.source).decode()

    @property
    def url(self):
        return (
            self.source if isinstance(self.source, str) else f"data:image/png;base64,{self.plain}"
        )


def _parts(parts, text_type, image):
    return [{"type": text_type, "text": p} if isinstance(p, str) else image(p) for p in parts]


def _chat(role, parts):
    if role == "call":
        call = {"id": "a", "type": "function", "function": {"name": "now", "arguments": "{}"}}
        return {"role": "assistant", "tool_calls": [call]}
    content = _parts(parts, "text", lambda f: {"type": "image_url", "image_url": {"url": f.url}})
    return {"role": role, "content": content} | ({"tool_call_id": "a"} if role == "tool" else {})


def _image_block(file):
    if isinstance(file.source, str):
        return {"type": "image", "source": {"type": "url", "url": file.url}}
    source = {"type": "base64", "media_type": "image/png", "data": file.plain}
    return {"type": "image", "source": source}


def _messages(role, parts):
    content = _parts(parts, "text", _image_block)
    if role == "call":
        role, content = "assistant", [{"type": "tool_use", "id": "a", "name": "now", "input": {}}]
    elif role == "tool":
        role, content = "user", [{"type": "tool_result", "tool_use_id": "a", "content": content}]
    return {"role": role, "content": content}


def _responses(role, parts):
    content = _parts(parts, "input_text", lambda f: {"type": "input_image", "image_url": f.url})
    if role == "call":
        return {"type": "function_call", "call_id": "a", "name": "now", "arguments": "{}"}
    if role == "tool":
        return {"type": "function_call_output", "call_id": "a", "output": content}
    return {"role": role, "content": content}


def _ollama(role, parts):
    if role == "call":
        return {"role": "assistant", "tool_calls": [{"function": {"name": "now", "arguments": {}}}]}
    text = "\n".join(part for part in parts if isinstance(part, str))
    return {
        "role": role,
        "content": text,
        "images": [p.plain for p in parts if isinstance(p, File)],
    }


_APIS = {
    "chat": ("/v1/chat/completions", "messages", _chat, "content"),
    "messages": ("/v1/messages", "messages", _messages, "content"),
    "responses": ("/v1/responses", "input", _responses, "content"),
    "ollama": ("/api/chat", "messages", _ollama, "images"),
}
APIS = tuple(_APIS)
PATHS = {api: path for api, (path, *_) in _APIS.items()}
CALL = ("call",)


def body_of(api, *turns):
    _, field, write, _ = _APIS[api]
    return {field: [write(role, parts) for role, *parts in turns], "stream": False}


def send(served, api, *turns, path="", **fields):
    """`path` is added to that of the API's route."""
    return served.post(PATHS[api] + path, json=body_of(api, *turns) | fields)


def place(api, turn):
    """How errors and reports name the first part of a user's turn, which must be a file."""
    _, field, _, parts = _APIS[api]
    return f"{field}[{turn}].{parts}[0]"


def reports(response):
    assert response.status_code == 200, response.text
    return [(each["kind"], each["detail"]) for each in response.json()["toolcall_proxy"]["repairs"]]


def refusal(response):
    assert response.status_code == 400, response.text
    error = response.json()["error"]
    return error if isinstance(error, str) else error["message"]
