"""Reading case files, which have one JSON object to a line, and files of tools.

A case's fields may have our names, or those of the API from which it was copied.
"""

import logging
import re
from functools import cache
from pathlib import Path
from typing import Any, get_args

from proxy.cases.case import Case
from proxy.core.errors import InputError, ProxyError
from proxy.core.events import FinishReason
from proxy.core.request import Message, Request, ToolChoice
from proxy.core.tools import Tool, read_tools
from proxy.formats import Format, format_from_text, load_format
from proxy.prompt.render.builder import PromptBuilder
from proxy.prompt.template.detection import detect
from proxy.prompt.template.sandbox import Template
from proxy.support.files import json_values, read_json_values, read_text

log = logging.getLogger(__name__)

_EVENT_FRAMING = re.compile(r"^(?:data:|(?:event|id|retry|):.*)", re.MULTILINE)
"""What surrounds an MCP server's reply when it comes as a server-sent event."""
_TYPES: dict[str, tuple[type, str]] = {
    **dict.fromkeys(("id", "kind", "finish", "tool_choice"), (object, "anything")),
    **dict.fromkeys(
        ("output", "format", "grammar", "template", "prompt_end", "second_choice"),
        (str, "a string"),
    ),
    **dict.fromkeys(("template_kwargs", "expect"), (dict, "an object")),
    "tools": (list, "a list"),
    "parallel_tool_calls": (bool, "true or false"),
}
"""The type of each field, and how an error describes that type."""
_OTHER_NAMES = {
    "finish_reason": "finish",
    "done_reason": "finish",
    "stop_reason": "finish",
    "chat_template_kwargs": "template_kwargs",
}
"""Our own name counts before these, and they in this order: vLLM's `stop_reason` is a token."""
_FINISHES: dict[FinishReason, tuple[str, ...]] = {
    "stop": ("stop", "tool_calls", "function_call", "end_turn", "tool_use", "stop_sequence", "eos"),
    "length": ("length", "max_tokens", "max_output_tokens", "limit", "content_filter"),
}


def read_tools_file(path: Path) -> tuple[Tool, ...]:
    """A list of tools, one tool to a line, a request with `tools`, or an MCP server's replies."""
    tools: tuple[Tool, ...] | None = None
    for line, value in json_values(_EVENT_FRAMING.sub("", read_text(path)), path):
        try:
            if (declared := _declared_in(value)) is not None:
                tools = read_tools([*(tools or ()), *declared])
        except ProxyError as error:
            raise InputError(f"{path}:{line}: {error}") from None
    if tools is None:
        raise InputError(f"{path} is empty, or holds no list of tools; write [] for no tools")
    return tools


def _declared_in(value: Any) -> list[Any] | None:
    """The tools in one value of a tools file. None for a message of MCP about something else."""
    if isinstance(value, list):
        return [tool for item in value for tool in _declared_in(item) or ()]
    if not isinstance(value, dict) or "name" in value:
        return [value]
    if "error" in value:
        raise InputError(f"the server answered with an error: {value['error']}")
    if "jsonrpc" in value or "result" in value:
        result = value.get("result")
        return _declared_in(result) if isinstance(result, dict) and "tools" in result else None
    listed = value.get("tools", value.get("functions", value))
    return listed if isinstance(listed, list) else [listed]


def read_cases(
    path: Path, templates: Path | None = None, format: Format | None = None, *, judged: bool = False
) -> list[Case]:
    """All of the file's cases. The first faulty one raises an error that names its line.

    `templates` is the folder of the templates that cases name, and `format` replaces the format of
    every case. Cases that are to be `judged` must say what they expect.
    """
    reader, cases = _CaseReader(path, templates, format), []
    unused: dict[str, int] = {}
    for line, value in read_json_values(path):
        try:
            for item in value if isinstance(value, list) else [value]:
                fields, others = _read_fields(item)
                unused = dict.fromkeys(others, line) | unused
                cases.append(reader.case(fields))
                if judged:
                    _check_expectation(cases[-1].expect)
        except ProxyError as error:
            raise InputError(f"{path}:{line}: {error}") from None
    if not cases:
        raise InputError(f"{path} holds no cases")
    for name, line in unused.items():
        log.warning("%s:%d: the field %r has no effect", path, line, name)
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


class _CaseReader:
    """Makes cases from the JSON objects of one file.

    Many cases name the same template, and probing a template is slow. So it keeps each template with
    its detected format, each grammar that cases bring along, and a prompt builder for each pair of
    template and format.
    """

    def __init__(self, path: Path, templates: Path | None, format: Format | None) -> None:
        self._folder = path.parent
        self._templates = templates
        self._format_override = format
        self._detected: dict[str, tuple[Template, Format]] = {}
        self._format_from_text = cache(format_from_text)
        self._builders: dict[tuple[str, Format], PromptBuilder] = {}

    def case(self, data: dict[str, Any]) -> Case:
        tools = read_tools(data.get("tools"))
        format = self._format_override or self._format(data)
        return Case(
            id=data.get("id"),
            format=format,
            tools=tools,
            output=data["output"],
            prompt_end=self._prompt_end(data, format, tools),
            finish=data["finish"],
            kind=str(data.get("kind") or ""),
            expect=data.get("expect"),
            template=data.get("template"),
            template_kwargs=data.get("template_kwargs"),
            second_choice=data.get("second_choice"),
            tool_choice=data.get("tool_choice", "auto"),
            parallel_tool_calls=data.get("parallel_tool_calls", True),
        )

    def _format(self, data: dict[str, Any]) -> Format:
        """The format that the case names, or else the one detected from its template.

        A grammar file is looked for beside the case file first. The case's own copy comes last, so
        that a grammar can be corrected against the cases that were saved under it.
        """
        if name := data.get("format"):
            beside = self._folder / name
            if beside.suffix == ".lark" and beside.is_file():
                return load_format(beside)
            if data.get("grammar") and not Path(name).is_file():
                return self._format_from_text(beside.stem, data["grammar"])
            return load_format(name)
        if not data.get("template"):
            raise InputError("the case has neither 'format' nor 'template'")
        return self._template(data["template"])[1]

    def _prompt_end(self, data: dict[str, Any], format: Format, tools: tuple[Tool, ...]) -> str:
        """The case's own `prompt_end`, or else a short prompt rendered from its template."""
        given, name = data.get("prompt_end"), data.get("template")
        if given is not None or not name:
            return given or ""
        if (name, format) not in self._builders:
            self._builders[name, format] = PromptBuilder(self._template(name)[0], format)
        variables = data.get("template_kwargs") or {}
        request = Request((Message("user", "Hello."),), tools, template_kwargs=variables)
        return self._builders[name, format].build(request).text

    def _template(self, name: str) -> tuple[Template, Format]:
        """The template with its detected format. The name may leave out ".jinja"."""
        if name not in self._detected:
            path = (self._templates or self._folder) / name
            if not path.is_file() and path.suffix != ".jinja":
                path = path.with_name(path.name + ".jinja")
            if not path.is_file():
                raise InputError(f"there is no template {path}; name its folder with --templates")
            template = Template(read_text(path), origin=str(path))
            self._detected[name] = (template, detect(template).format)
        return self._detected[name]


def _read_fields(case: Any) -> tuple[dict[str, Any], list[str]]:
    """The fields under our names, and the names of those that have no effect."""
    if not isinstance(case, dict):
        raise InputError("a case must be a JSON object")
    given = {_snake_case(name): value for name, value in case.items() if value is not None}
    fields = {name: given.pop(name) for name in _TYPES if name in given}
    for other, name in _OTHER_NAMES.items():
        if name not in fields and other in given:
            fields[name] = given.pop(other)
    for name in ("id", "tools", "output"):
        if name not in (fields if name == "output" else case):
            raise InputError(f"the case has no {name!r}")
    for name, value in fields.items():
        if not isinstance(value, _TYPES[name][0]):
            raise InputError(f"{name!r} must be {_TYPES[name][1]}")
    fields["finish"] = _finish_reason(fields.get("finish", "stop"))
    if fields.get("tool_choice", "auto") not in get_args(ToolChoice):
        given["tool_choice"] = fields.pop("tool_choice")
    if fields.get("template_kwargs") and not fields.keys() & {"template", "prompt_end"}:
        given["template_kwargs"] = fields.pop("template_kwargs")
    unjudged = fields.get("expect", {}).keys() - {"tool_calls", "content", "reasoning"}
    return fields, [*given, *(f"expect.{name}" for name in sorted(unjudged))]


def _snake_case(name: str) -> str:
    return re.sub(r"-|(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _finish_reason(given: Any) -> FinishReason:
    for finish, words in _FINISHES.items():
        if _snake_case(str(given)) in words:
            return finish
    raise InputError(f'\'finish\' must be "stop" or "length", not {given!r}')
