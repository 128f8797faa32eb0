"""What a cached step of a long conversation costs, as a multiple of one tokenization of its prompt.

    python -m scripts.measure.steps MODEL [--messages N] [--api API] [TEMPLATE ...]

MODEL gives only the tokenizer. The whole server runs, on a model that computes nothing, and its CPU
time is counted from the request's bytes to the end of the response. What remains of it is mostly the
template's own work, since that renders the whole history at each step.
"""

import argparse
import asyncio
import inspect
import json
import re
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import median
from unittest.mock import patch

import httpx2
import numpy as np

from proxy.api.app import create_app
from proxy.bench.speed.free_model import FreeBackend
from proxy.core.request import Sampling
from proxy.core.settings import ModelSettings, ServerSettings
from proxy.core.vocabulary import Vocabulary
from proxy.drivers import ModelInfo
from proxy.drivers.llama import binding
from proxy.drivers.llama.backend import Feed, Row
from proxy.drivers.llama.costs import Costs
from proxy.drivers.llama.engine import Engine, EngineOptions
from proxy.runtime.model import LoadedModel
from proxy.support.client import Json
from scripts.llama_source import TEMPLATES, fetch_source
from tests.api.conversations import PATHS
from tests.common import FAMILIES

STEPS = 7
SOURCE = inspect.getsource(argparse)
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "line": {"type": "integer"}}}
TOOL = {"name": "read_file", "description": "Read a file from a line on.", "parameters": SCHEMA}


class Idle(FreeBackend):
    size = 1 << 21

    def __init__(self, words: Vocabulary, can_truncate: bool) -> None:
        self.can_truncate = can_truncate
        self._ready = np.eye(1, len(words.pieces), words.tokenize("x", True)[0], np.float32)[0]

    def decode(self, feeds: list[Feed]) -> list[list[Row]]:
        return [[self._ready] * feed.outputs for feed in feeds]


def step(api: str, number: int, size: int) -> list[Json]:
    """A call and its result, which has `size` characters of Python."""
    id, arguments = f"call_{number:05}", {"path": f"src/module_{number}.py", "line": number}
    result = f"{number}: " + SOURCE[(start := number * 97 % (len(SOURCE) - size)) : start + size]
    if api == "responses":
        call: Json = {
            "type": "function_call",
            "name": TOOL["name"],
            "arguments": json.dumps(arguments),
        }
        return [
            call | {"call_id": id},
            {"type": "function_call_output", "call_id": id, "output": result},
        ]
    if api == "messages":
        call = {"type": "tool_use", "id": id, "name": TOOL["name"], "input": arguments}
        answer = {"type": "tool_result", "tool_use_id": id, "content": result}
        return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [answer]}]
    function = {
        "name": TOOL["name"],
        "arguments": arguments if api == "ollama" else json.dumps(arguments),
    }
    call = {"id": id, "type": "function", "function": function}
    return [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": id, "content": result},
    ]


def body(api: str, steps: int, size: int) -> bytes:
    history = [{"role": "user", "content": "Find out why the build fails."}]
    history += (message for number in range(steps) for message in step(api, number, size))
    tools = [{"type": "function", "function": TOOL}]
    fields: dict[str, Json] = {
        "chat": {"messages": history, "tools": tools, "max_tokens": 1},
        "messages": {
            "messages": history,
            "tools": [{"name": TOOL["name"], "input_schema": SCHEMA}],
            "max_tokens": 1,
        },
        "responses": {
            "input": history,
            "tools": [{"type": "function"} | TOOL],
            "max_output_tokens": 1,
        },
        "ollama": {
            "messages": history,
            "tools": tools,
            "stream": False,
            "options": {"num_predict": 1},
        },
    }
    return json.dumps({"model": "none"} | fields[api]).encode()


def with_controls(words: Vocabulary, source: str, family: Json) -> Vocabulary:
    """The template's own markers become control tokens, as they are in its model's vocabulary."""
    found = {
        *re.findall(r'<\|[\w"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|\[/?[A-Z_]{3,}\]', source),
        *family["stop"],
    }
    added = {
        text: len(words.pieces) + at for at, text in enumerate(sorted(found - {*words.controls}))
    }
    pattern = re.compile(f"({'|'.join(map(re.escape, added)) or '(?!)'})")

    def tokenize(text: str, continues: bool) -> list[int]:
        parts = enumerate(pattern.split(text))
        return [
            t
            for at, part in parts
            for t in ([added[part]] if at % 2 else words.tokenize(part, True))
        ]

    pieces = [*words.pieces, *map(str.encode, added)]
    return replace(words, pieces=pieces, controls=words.controls | added, tokenize=tokenize)


async def measure(
    own_words: Vocabulary, template: str, options: argparse.Namespace
) -> tuple[int, float, float]:
    """The prompt's tokens, the seconds of a step, and those of one tokenization. Each is a median."""
    source, family = (TEMPLATES / template).read_text(), FAMILIES[template]
    words = with_controls(own_words, source, family)
    backend = Idle(words, not options.checkpoints)
    info = ModelInfo("none", "CPU", backend.size, words, source, Sampling(temperature=0))
    with (
        closing(Engine(backend, info, Costs(), EngineOptions(drafting="off"))) as engine,
        patch.object(engine, "generate", wraps=engine.generate) as generate,
    ):
        app = create_app(LoadedModel(engine, ModelSettings(read_ahead=False)), ServerSettings())
        steps, tokenizations = [], []
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app)) as client:
            for count in range(options.messages // 2 - STEPS, options.messages // 2 + 1):
                content, began = body(options.api, count, options.size), time.process_time()
                reply = await client.post(f"http://localhost{PATHS[options.api]}", content=content)
                steps.append(time.process_time() - began)
                assert reply.status_code == 200, reply.text
                tokens = generate.call_args.args[0].tokens
                text, began = words.decode(tokens), time.process_time()
                own_words.tokenize(text, False)
                tokenizations.append(time.process_time() - began)
    return len(tokens), median(steps[1:]), median(tokenizations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("templates", nargs="*", help="by default, all")
    parser.add_argument("--messages", type=int, default=600)
    parser.add_argument("--size", type=int, default=400, help="the characters of each result")
    parser.add_argument("--api", choices=PATHS, default="chat")
    parser.add_argument("--checkpoints", action="store_true", help="as for a hybrid model")
    options = parser.parse_intermixed_args()
    fetch_source()
    with closing(binding.Model(options.model, vocabulary_only=True)) as model:
        words = model.vocabulary()
        for template in options.templates or sorted(FAMILIES):
            tokens, seconds, once = asyncio.run(measure(words, template, options))
            print(
                f"{template:55}{tokens:8,} tokens {1000 * seconds:7.1f} ms {seconds / once:6.2f} times"
            )


if __name__ == "__main__":
    main()
