"""A real server with several models, and what the tests do to it."""

import re
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import anthropic
import httpx2
import ollama
import openai
import psutil

from tests.serving import HELLO, eventually

KEY = "sesame"
_PROGRAM = """
import proxy.cli, proxy.cli.server, proxy.api.http.replies
proxy.api.http.replies.KEEP_ALIVE_SECONDS = 0.05
proxy.cli.server._GRACE_SECONDS = 0
{more}
proxy.cli.main()
"""


@dataclass
class Site:
    """Its front opens a stream after a twentieth of a second, so it does that for every load."""

    url: str
    process: subprocess.Popen
    log: Path

    def __post_init__(self):
        self.http = httpx2.Client(base_url=self.url, headers={"x-api-key": KEY}, timeout=120)
        options = {"api_key": KEY, "max_retries": 0, "http_client": httpx2.Client(timeout=120)}
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url=self.url, **options)
        self.ollama = ollama.Client(self.url, headers={"authorization": f"Bearer {KEY}"})

    def children(self):
        """By their models' names."""
        found = {}
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.Error, IndexError):
                found[child.cmdline()[4]] = child
        return found

    def loaded(self):
        return {model.model for model in self.ollama.ps().models}

    def unload(self, name):
        assert self.ollama.generate(name, keep_alive=0).done_reason == "unload"
        eventually(lambda: name not in self.loaded())

    def rows(self, kind="requests"):
        """The inspector's, newest first."""
        return self.http.get("/inspector/requests").json()[kind]

    def metric(self, series):
        found = re.search(
            rf"(?m)^toolcall_proxy_{re.escape(series)} (.*)", self.http.get("/metrics").text
        )
        return float(found[1]) if found else 0

    def streamed(self, api, model, tokens, on_text=lambda: None):
        """The model that says it answered, and its text. Each SDK's own helper collects the stream."""
        if api == "ollama":
            parts = []
            for part in self.ollama.chat(
                model, HELLO, stream=True, options={"num_predict": tokens}
            ):
                parts.append(part)
                if part.message.content:
                    on_text()
            assert parts[-1].done
            return parts[-1].model, "".join(part.message.content for part in parts)
        if api == "chat":
            opened = self.openai.chat.completions.stream(
                model=model, messages=HELLO, max_tokens=tokens
            )
        elif api == "responses":
            opened = self.openai.responses.stream(
                model=model, input="Hello", max_output_tokens=tokens
            )
        else:
            opened = self.anthropic.messages.stream(model=model, messages=HELLO, max_tokens=tokens)
        with opened as stream:
            events = []
            for event in stream:
                events.append(event)
                if event.type in ("text", "response.output_text.delta") or _is_chat_text(event):
                    on_text()
            return _COLLECTORS[api](stream, events)


def _is_chat_text(event):
    return event.type == "content.delta" and event.delta


def _chat(stream, events):
    answer = stream.current_completion_snapshot
    assert {event.chunk.id for event in events if event.type == "chunk"} == {answer.id}
    assert answer.choices[0].message.role == "assistant" and answer.choices[0].finish_reason
    return answer.model, answer.choices[0].message.content


def _responses(_, events):
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events].count("response.created") == 1
    answer = events[-1].response
    assert answer.id == events[0].response.id
    if answer.error:
        raise RuntimeError(answer.error.message)
    return answer.model, answer.output_text


def _messages(stream, _):
    answer = stream.get_final_message()
    assert answer.stop_reason
    return answer.model, "".join(block.text for block in answer.content)


_COLLECTORS = {"chat": _chat, "responses": _responses, "messages": _messages}
APIS = (*_COLLECTORS, "ollama")


@contextmanager
def started(folder, *arguments, more=""):
    log = folder / "log"
    command = [sys.executable, "-c", _PROGRAM.format(more=more), "serve", "--port", "0"]
    command += map(str, ("--api-key", KEY, "--cache-dir", folder, *arguments))
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            while not (ready := re.search(r"ready +(\S+)/v1", log.read_text())):
                assert process.poll() is None, log.read_text()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.05)
            yield Site(ready[1], process, log)
        finally:
            process.kill()
    assert "Traceback" not in log.read_text(), log.read_text()
