"""Case files: a model's text with what is needed to parse it, one JSON object to a line."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, get_args

from proxy.core.errors import InputError, ProxyError
from proxy.core.events import Event, FinishReason, Reasoning, Repair, Text, ToolCall
from proxy.core.request import Message, Request
from proxy.core.tools import Tool, read_tools
from proxy.formats import Format, load_format
from proxy.parsing import Scanner
from proxy.prompt.builder import PromptBuilder
from proxy.prompt.detection import detect
from proxy.prompt.template import Template
from proxy.support.files import read_json_values, read_text

_FIELDS: dict[str, tuple[type, str]] = {
    **dict.fromkeys(
        ("output", "format", "template", "prompt_end", "second_choice"), (str, "a string")
    ),
    **dict.fromkeys(("template_kwargs", "expect"), (dict, "an object")),
    "tools": (list, "a list"),
}


@dataclass(frozen=True)
class Parsed:
    case: "Case"
    content: str
    reasoning: str
    calls: list[ToolCall]
    repairs: list[Repair]
    error: str = ""

    @staticmethod
    def of(case: "Case", events: Sequence[object]) -> "Parsed":
        return Parsed(
            case,
            "".join(event.text for event in events if isinstance(event, Text)),
            "".join(event.text for event in events if isinstance(event, Reasoning)),
            [event for event in events if isinstance(event, ToolCall)],
            [event for event in events if isinstance(event, Repair)],
        )

    def as_json(self) -> str:
        """One line. The arguments go in as written, so that no number is rounded."""

        def dump(value: Any) -> str:
            return json.dumps(value, ensure_ascii=False)

        calls = ", ".join(
            f'{{"name": {dump(c.name)}, "arguments": {c.arguments_json}}}' for c in self.calls
        )
        head = {} if self.case.id is None else {"id": self.case.id}
        head |= {
            "format": self.case.format.name,
            "content": self.content,
            "reasoning": self.reasoning,
        }
        head |= {"error": self.error} if self.error else {}
        repairs = dump([asdict(repair) for repair in self.repairs])
        line = f'{dump(head)[:-1]}, "tool_calls": [{calls}], "repairs": {repairs}}}'
        # Some tools end a line at these too.
        return line.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)})


@dataclass(frozen=True)
class Case:
    id: Any
    format: Format
    tools: tuple[Tool, ...]
    output: str
    prompt_end: str = ""
    finish: FinishReason = "stop"
    kind: str = ""
    expect: dict[str, Any] | None = None
    template: str | None = None
    template_kwargs: dict[str, Any] | None = None
    second_choice: str | None = None
    """What the scripted model writes instead, once it has been refused or the turn has gone back."""

    def parse(self, chunk: int = 0) -> Parsed:
        size = chunk or len(self.output) or 1
        return self.parse_pieces(
            self.output[at : at + size] for at in range(0, len(self.output), size)
        )

    def parse_pieces(self, pieces: Iterable[str]) -> Parsed:
        scanner = Scanner(self.format, self.tools, self.prompt_end)
        events: list[Event] = [event for piece in pieces for event in scanner.feed(piece)]
        events += scanner.finish(self.finish)
        return Parsed.of(self, events)


def read_tools_file(path: Path) -> tuple[Tool, ...]:
    """A list of tools, one tool to a line, or a request that has `tools`."""
    tools: tuple[Tool, ...] = ()
    values = list(read_json_values(path))
    if not values:
        raise InputError(f"{path} is empty; write [] for no tools")
    for line, value in values:
        if isinstance(value, dict) and "name" not in value:
            value = value.get("tools", value.get("functions", value))
        try:
            tools = read_tools([*tools, *(value if isinstance(value, list) else [value])])
        except ProxyError as error:
            raise InputError(f"{path}:{line}: {error}") from None
    return tools


def read_cases(
    path: Path, templates: Path | None = None, format: Format | None = None, *, judged: bool = False
) -> list[Case]:
    """All cases, or an error with its line. `format` replaces that of each case.

    Cases that are to be `judged` must say what they expect.
    """
    reader, cases = _Reader(path, templates, format), []
    for line, value in read_json_values(path):
        try:
            for item in value if isinstance(value, list) else [value]:
                cases.append(reader.case(item))
                if judged:
                    _check_expectation(cases[-1].expect)
        except ProxyError as error:
            raise InputError(f"{path}:{line}: {error}") from None
    if not cases:
        raise InputError(f"{path} holds no cases")
    return cases


def _check_expectation(expect: dict[str, Any] | None) -> None:
    calls = (expect or {}).get("tool_calls")
    if not expect or not isinstance(calls, list):
        raise InputError("the case needs 'expect', with a list of 'tool_calls'")
    for call in calls:
        named = isinstance(call, dict) and isinstance(call.get("name"), str)
        if not named or not isinstance(call.get("arguments"), dict):
            raise InputError("each expected call needs a 'name', and 'arguments' as an object")
    if any(not isinstance(expect.get(key) or "", str) for key in ("content", "reasoning")):
        raise InputError("the expected 'content' and 'reasoning' must be strings")


class _Reader:
    def __init__(self, path: Path, templates: Path | None, format: Format | None) -> None:
        self._folder = path.parent
        self._templates = templates
        self._format = format
        self._detected: dict[str, tuple[Template, Format]] = {}
        self._builders: dict[tuple[str, Format], PromptBuilder] = {}

    def case(self, data: Any) -> Case:
        if not isinstance(data, dict):
            raise InputError("a case must be a JSON object")
        for field in ("id", "tools", "output"):
            if field not in data or (field == "output" and data[field] is None):
                raise InputError(f"the case has no {field!r}")
        for field, (shape, described) in _FIELDS.items():
            if data.get(field) is not None and not isinstance(data[field], shape):
                raise InputError(f"{field!r} must be {described}")
        finish: Any = "stop" if data.get("finish") in (None, "tool_calls") else data["finish"]
        if finish not in get_args(FinishReason):
            raise InputError(f'\'finish\' must be "stop" or "length", not {finish!r}')
        tools, name = read_tools(data["tools"]), data.get("template")
        if not (self._format or data.get("format") or name):
            raise InputError("the case has neither 'format' nor 'template'")
        format = self._format or (
            self._named(data["format"]) if data.get("format") else self._template(str(name))[1]
        )
        ending = data.get("prompt_end")
        if ending is None and name:
            request = Request(
                (Message("user", "Hello."),),
                tools,
                template_kwargs=data.get("template_kwargs") or {},
            )
            if (name, format) not in self._builders:
                self._builders[name, format] = PromptBuilder(self._template(name)[0], format)
            ending = self._builders[name, format].build(request).text
        kind = str(data.get("kind") or "")
        return Case(
            data["id"],
            format,
            tools,
            data["output"],
            ending or "",
            finish,
            kind,
            data.get("expect"),
            name,
            data.get("template_kwargs"),
            data.get("second_choice"),
        )

    def _named(self, name: str) -> Format:
        beside = self._folder / name
        return load_format(beside if beside.suffix == ".lark" and beside.is_file() else name)

    def _template(self, name: str) -> tuple[Template, Format]:
        if name not in self._detected:
            path = (self._templates or self._folder) / name
            path = (
                path
                if path.is_file() or path.suffix == ".jinja"
                else path.with_name(path.name + ".jinja")
            )
            if not path.is_file():
                raise InputError(f"there is no template {path}; name its folder with --templates")
            template = Template(read_text(path), origin=str(path))
            self._detected[name] = (template, detect(template).format)
        return self._detected[name]
