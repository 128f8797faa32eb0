"""Requests to Ollama's routes, by hand and through the official client."""

import asyncio
import json
from types import SimpleNamespace

import httpx
import ollama

from proxy.core.errors import ModelError
from proxy.runtime.catalog import Catalog
from proxy.runtime.interface import Loading
from tests.common import FIND, NOW
from tests.serving import HELLO


def ollama_client(served):
    """The official client, joined to a `Served` without a socket."""

    def passed_on(request):
        response = served.request(request.method, request.url.path, content=request.read())
        return httpx.Response(response.status_code, content=response.content)

    return ollama.Client("http://localhost", transport=httpx.MockTransport(passed_on))


def chat(served, **fields):
    body = {"messages": HELLO, "tools": [FIND, NOW], "stream": False} | fields
    return served.post("/api/chat", json=body)


def generate(served, **fields):
    return served.post("/api/generate", json={"prompt": "Hello", "stream": False} | fields)


def lines(response):
    assert response.status_code == 200, response.text
    return [json.loads(line) for line in response.text.splitlines()]


def reports(response):
    return [each["detail"] for each in lines(response)[-1]["toolcall_proxy"]["repairs"]]


def error(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]


class Unloadable:
    """Models that only say what they were asked to do, in `asked`."""

    can_unload = True

    def __init__(self, *cards):
        self.catalog, self.asked = Catalog(cards), []

    def model(self, name, keep_alive=None):
        async def load(task=None):
            self.asked.append((name, keep_alive))
            if task:
                raise ModelError("it\ndied")

        async def generate(task):
            yield Loading()
            await asyncio.sleep(0.02)
            await load(task)

        return SimpleNamespace(
            card=self.catalog.cards[name], load=load, generate=generate, embed=load
        )

    async def unload(self, name):
        self.asked.append((name, "unload"))
