"""The parsers under test: ours, and any program that speaks the protocol of docs/benchmarks.md."""

import json
import re
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from proxy.cases.case import Case
from proxy.core.errors import InputError
from proxy.core.vocabulary import any_of
from proxy.formats import Format

OWN = "toolcall-proxy"
PEERS = ("vllm", "sglang")

_SPECIAL_TOKEN = re.compile(r"\]<\]\w+\[>\[|<[^<>\s=]+>|\[/?[A-Z_]+\]")
"""The usual shapes of a special token: `]<]minimax[>[`, `<tool_call>` and `[TOOL_CALLS]`."""
_PROMPT_END_CHARACTERS = 200
"""Another parser is sent this much of the prompt, which is enough to show an open block."""


@dataclass(frozen=True)
class Outcome:
    """What a parser made of one case."""

    content: str = ""
    reasoning: str = ""
    calls: list[tuple[str, str]] = field(default_factory=list)
    """Each call's name, and its arguments as text."""
    error: str = ""
    seconds: float = 0.0
    """The CPU time of the parse."""


@cache
def token_markers(format: Format) -> list[str]:
    """The markers that a tokenizer is likely to keep whole."""
    return sorted(set(_SPECIAL_TOKEN.findall(" ".join(format.tags))))


class OwnParser:
    """Our parser, in this process."""

    name = OWN

    def parse(self, case: Case, chunks: list[str] | None) -> Outcome:
        began = time.process_time()
        parsed = case.parse() if chunks is None else case.parse_pieces(chunks)
        calls = [(call.name, call.arguments_json) for call in parsed.calls]
        return Outcome(parsed.content, parsed.reasoning, calls, "", time.process_time() - began)


class ExternalParser:
    """Another parser, as a child process that answers each line of JSON with one line.

    The process runs until `close`. It gets one case at a time, so the lines need no ids.
    """

    def __init__(self, name: str, command: list[str]) -> None:
        self.name = name
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process
        try:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log
            )
        except OSError as error:
            raise InputError(f"cannot start the {name} adapter: {error}") from None

    def parse(self, case: Case, chunks: list[str] | None) -> Outcome | None:
        request = {
            "format": case.format.name,
            "template": case.template,
            "template_kwargs": case.template_kwargs or {},
            "markers": token_markers(case.format),
            "tools": [{"type": "function", "function": tool.definition} for tool in case.tools],
            "prompt_end": case.prompt_end[-_PROMPT_END_CHARACTERS:],
            "in_reasoning": case.format.opens_reasoning(case.prompt_end),
            "output": case.output,
            "chunks": chunks,
            "finish": case.finish,
        }
        try:
            answer = self._exchange(request)
            return None if answer.get("unsupported") else _outcome(answer)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            self._log.seek(0)
            last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise InputError(
                f"the {self.name} adapter gave no valid answer: {last_line or error}"
            ) from None

    def _exchange(self, request: dict[str, Any]) -> Any:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(json.dumps(request).encode() + b"\n")
        self._process.stdin.flush()
        return json.loads(self._process.stdout.readline())

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._log.close()


Adapter = OwnParser | ExternalParser
"""Its `parse` takes the chunks as a stream, or else the whole output. An unknown format gives None."""


def _outcome(answer: dict[str, Any]) -> Outcome:
    return Outcome(
        content=str(answer.get("content") or ""),
        reasoning=str(answer.get("reasoning") or ""),
        calls=[(call["name"], _text(call["arguments"])) for call in answer.get("tool_calls") or ()],
        error=str(answer.get("error") or ""),
        seconds=float(answer.get("seconds") or 0),
    )


def _text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def peer_commands(environment: Path) -> dict[str, list[str]]:
    """The adapter's command for each peer. `environment` is a virtual environment or its Python."""
    python = environment / "bin" / "python" if environment.is_dir() else environment
    if not python.is_file():
        raise InputError(f"--peers: there is no {python}; docs/benchmarks.md shows how to make it")
    script = Path(__file__).parent / "peers" / "adapter.py"
    return {name: [str(python), str(script), name] for name in PEERS}


def as_tokens(case: Case, size: int) -> list[str]:
    """The output as a tokenizer might cut it: markers whole, and other text in `size` characters."""
    marker = any_of(token_markers(case.format)).pattern
    return re.findall(f"(?s){marker}|(?:(?!{marker}).){{1,{size}}}", case.output)
