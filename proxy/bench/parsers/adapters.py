"""The parsers under test: ours, and any program that speaks the protocol of docs/benchmarks.md."""

import json
import re
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from proxy.cases.case import Case
from proxy.core.errors import InputError
from proxy.formats import Format

OWN = "toolcall-proxy"
PEERS = ("vllm", "sglang")

_TOKEN = re.compile(r"\]<\]\w+\[>\[|<[^<>\s=]+>|\[/?[A-Z_]+\]")


@dataclass
class Outcome:
    content: str = ""
    reasoning: str = ""
    calls: list[tuple[str, str]] = field(default_factory=list)
    """Each call's name, and its arguments as text."""
    error: str = ""
    seconds: float = 0.0


class Adapter(Protocol):
    name: str

    def parse(self, case: Case, chunks: list[str] | None) -> Outcome | None:
        """With no `chunks`, the output whole. None if this parser lacks the format."""

    def close(self) -> None: ...


@cache
def token_markers(format: Format) -> list[str]:
    """The markers that a tokeniser is likely to keep whole."""
    return sorted(set(_TOKEN.findall(" ".join(format.tags))))


class OwnParser:
    name = OWN

    def parse(self, case: Case, chunks: list[str] | None) -> Outcome:
        began = time.process_time()
        parsed = case.parse() if chunks is None else case.parse_pieces(chunks)
        calls = [(call.name, call.arguments_json) for call in parsed.calls]
        return Outcome(parsed.content, parsed.reasoning, calls, "", time.process_time() - began)

    def close(self) -> None:
        pass


class Program:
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
        question = {
            "format": case.format.name,
            "template": case.template,
            "template_kwargs": case.template_kwargs or {},
            "markers": token_markers(case.format),
            "tools": [{"type": "function", "function": tool.definition} for tool in case.tools],
            "prompt_end": case.prompt_end[-200:],
            "in_reasoning": case.format.opens_reasoning(case.prompt_end),
            "output": case.output,
            "chunks": chunks,
            "finish": case.finish,
        }
        try:
            answer = self._exchange(question)
            if answer.get("unsupported"):
                return None
            calls = [
                (call["name"], _text(call["arguments"])) for call in answer.get("tool_calls") or ()
            ]
            texts = [str(answer.get(key) or "") for key in ("content", "reasoning", "error")]
            return Outcome(texts[0], texts[1], calls, texts[2], float(answer.get("seconds") or 0))
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            self._log.seek(0)
            said = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise InputError(
                f"the {self.name} adapter gave no valid answer: {said or error}"
            ) from None

    def _exchange(self, question: dict[str, Any]) -> Any:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(json.dumps(question).encode() + b"\n")
        self._process.stdin.flush()
        return json.loads(self._process.stdout.readline())

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._log.close()


def _text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def peer_commands(environment: Path) -> dict[str, list[str]]:
    """`environment` is a virtual environment, or its Python."""
    python = environment / "bin" / "python" if environment.is_dir() else environment
    if not python.is_file():
        raise InputError(f"--peers: there is no {python}; docs/benchmarks.md shows how to make it")
    script = Path(__file__).parent / "peers" / "adapter.py"
    return {name: [str(python), str(script), name] for name in PEERS}
