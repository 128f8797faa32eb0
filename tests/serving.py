"""The application on a scripted model, with a socket or without."""

import dataclasses
import json
import socket
import threading
import time
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import uvicorn
from fastapi.testclient import TestClient

from proxy.api.app import create_app
from proxy.core.settings import ModelSettings, ServerSettings
from proxy.drivers.llama.vision.image_tokens import chunk_tokens
from proxy.prompt.template.probing import probe
from proxy.prompt.template.sandbox import Template
from proxy.runtime.model import LoadedModel
from tests.common import FIND, NOW
from tests.scripted import ScriptedDriver, vocabulary_for

HELLO = [{"role": "user", "content": "Hello"}]

_template, _probe = cache(Template), cache(probe)


def _loaded_model(driver, settings):
    """A new model, which shares compiled templates with earlier ones like it."""
    with (
        patch("proxy.runtime.describing.Template", _template),
        patch("proxy.prompt.render.builder.probe", _probe),
    ):
        return LoadedModel(driver, settings)


def image_tokens(digest, width, height, number=0):
    """A projector's part: an embedding for each tile of 16 by 16 pixels, and one more."""
    size = 1 + (width // 16) * (height // 16)
    return tuple(chunk_tokens(digest, size, size))


class Served(TestClient):
    def __init__(
        self, *scripts, format="hermes", control=True, driver=None, sees=False, **settings
    ):
        options = {"words": vocabulary_for(format, control)} | (driver or {})
        self.driver = ScriptedDriver(*scripts, **options)
        if sees:
            seeing = {"projector": "mmproj.gguf", "image_tokens": image_tokens}
            self.driver.info = dataclasses.replace(self.driver.info, **seeing)
        server = {
            f.name: settings.pop(f.name)
            for f in dataclasses.fields(ServerSettings)
            if f.name in settings
        }
        model = _loaded_model(self.driver, ModelSettings(format=format, **settings))
        settings = ServerSettings(**server)
        self.token = settings.access.token
        super().__init__(create_app(model, settings), base_url="http://localhost")
        if not settings.access.key:
            self.headers["x-api-key"] = self.token

    def ask(self, **fields):
        body = {"messages": HELLO, "tools": [FIND, NOW], "max_tokens": 2000} | fields
        return self.post("/v1/chat/completions", json=body)

    def seen(self):
        """The last job's prompt, with the size of each image in the place of its tokens."""
        job, pieces = self.driver.jobs[-1], self.driver.info.vocabulary.pieces
        images, text, at = iter(job.images), b"", 0
        while at < len(job.tokens):
            if job.tokens[at] >= 0:
                text, at = text + pieces[job.tokens[at]], at + 1
                continue
            image = next(images)
            assert tuple(job.tokens[at : at + len(image.tokens)]) == image.tokens
            text, at = text + f"<{image.width}x{image.height}>".encode(), at + len(image.tokens)
        return text.decode()

    def chat(self, **fields):
        """The first choice as plain data."""
        response = self.ask(**fields)
        assert response.status_code == 200, response.text
        body = response.json()
        message = body["choices"][0]["message"]
        calls = [call["function"] for call in message.get("tool_calls", ())]
        return {
            "content": message["content"],
            "reasoning": message.get("reasoning_content"),
            "calls": [(call["name"], json.loads(call["arguments"])) for call in calls],
            "finish": body["choices"][0]["finish_reason"],
            "repairs": [repair["kind"] for repair in body["toolcall_proxy"]["repairs"]],
            "message": message,
        }


def owners_client(model):
    settings = ServerSettings()
    headers = {"x-api-key": settings.access.token}
    return TestClient(create_app(model, settings), base_url="http://localhost", headers=headers)


def frames(response):
    """The JSON of each server-sent event."""
    assert response.status_code == 200, response.text
    lines = [line for line in response.text.split("\n") if line.startswith("data: {")]
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def hermes(name="find_bird", /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@contextmanager
def listening(app):
    """The URL at which `app` runs, on a thread."""
    server = uvicorn.Server(
        uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=1)
    )
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def eventually(condition):
    """Waits for what another thread or process must soon do."""
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("it never happened")
