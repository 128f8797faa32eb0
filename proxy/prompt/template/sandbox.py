"""A chat template, rendered as transformers renders it, in a sandbox with limits.

A template comes with a downloaded model, so it is an untrusted program.
"""

import json
import threading
import time
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
import jinja2.meta
from jinja2 import Undefined, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import SandboxedEnvironment, safe_range
from jinja2.utils import Namespace

from proxy.core.errors import TemplateError
from proxy.prompt.template.scans import RESUME, ScanCache, rewrite_loops

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
"""ChatML, for a model that has no template."""

_MAX_SECONDS = 10.0
"""The CPU time that one rendering may take."""
_MAX_CHARACTERS = 1 << 27
"""The largest output, and the largest string or list that a template may build."""
_MAX_REPEATED = 1 << 20
"""The bound on `*`, `**` and padding. It is checked first, since one such step can fill the memory."""
_PADDING_METHODS = ("center", "ljust", "rjust", "zfill", "expandtabs")
_DICT_ATTRIBUTES = frozenset(dir(dict))
_HARMLESS_ATTRIBUTES = frozenset(
    [(dict, name) for name in ("get", "items")]
    + [(str, name) for name in ("endswith", "lstrip", "rstrip", "split", "startswith", "strip")]
    + [(LoopContext, name) for name in ("first", "index", "index0", "last")]
)
_clock = threading.local()
"""Holds the deadline of the rendering that this thread is running."""


class TemplateLimitError(TemplateError):
    """The template exceeded a limit of its sandbox. Retrying it with other input is pointless."""


def _check_time() -> None:
    """The thread's CPU time takes a system call, and cannot be up before that much real time is."""
    if time.monotonic() > _clock.earliest and time.thread_time() > _clock.deadline:
        raise SecurityError(f"it ran for more than {_MAX_SECONDS:.0f} seconds")


def _start_clock() -> None:
    _clock.earliest = time.monotonic() + _MAX_SECONDS
    _clock.deadline = time.thread_time() + _MAX_SECONDS


def _timed(items: Any) -> Iterator[Any]:
    for item in items:
        _check_time()
        yield item


def _sized(value: Any) -> Any:
    if isinstance(value, (str, list)) and len(value) > _MAX_CHARACTERS:
        raise SecurityError("it built too large a value")
    return value


class _Sandbox(SandboxedEnvironment):
    """Jinja's sandbox, with limits on time and size.

    It is not the immutable sandbox, because some templates change lists. That is safe, since each
    rendering gets its own copies.
    """

    intercepted_binops = frozenset({"*", "**", "+"})

    def getattr(self, obj: Any, attribute: str) -> Any:
        """The commonest cases give what the general code would, in a fraction of its time."""
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else Undefined(obj=obj, name=attribute)
        if kind is Namespace and attribute[0] != "_" and attribute in obj._Namespace__attrs:
            return obj._Namespace__attrs[attribute]
        if (kind, attribute) in _HARMLESS_ATTRIBUTES:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_time()
        if getattr(target, "__name__", "") in _PADDING_METHODS and args and args[0] > _MAX_REPEATED:
            raise SecurityError("it built too large a value")
        # None of these asks for Jinja's context.
        if (
            type(target) in (BuiltinMethodType, Macro)
            or target is Namespace
            or target is safe_range
        ):
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            return _sized(target(*args, **kwargs))
        return _sized(super().call(context, target, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+":
            return _sized(left + right)
        sizes = [len(x) if isinstance(x, str | list | tuple) else abs(x) for x in (left, right)]
        if sizes[0] * sizes[1] > _MAX_REPEATED or (operator == "**" and sizes[1] > 64):
            raise SecurityError("it built too large a value")
        return _sized(super().call_binop(context, operator, left, right))


class _Generation(Extension):
    """`{% generation %}` marks text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's own attribute

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """`tojson` as transformers defines it. Jinja's own would escape HTML and sort the keys."""
    return _encoder(ensure_ascii, indent, separators and tuple(separators), sort_keys).encode(value)


@lru_cache(16)
def _encoder(ensure_ascii: bool, indent: Any, separators: Any, sort_keys: bool) -> json.JSONEncoder:
    return json.JSONEncoder(
        ensure_ascii=ensure_ascii,
        indent=indent,
        separators=separators,
        sort_keys=sort_keys,
        default=lambda other: None if isinstance(other, Undefined) else list(other),
    )


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_ENVIRONMENT = _Sandbox(
    trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
)
_ENVIRONMENT.filters.update(tojson=_to_json, _timed=_timed, _sized=_sized)
_ENVIRONMENT.globals.update(
    raise_exception=_raise, strftime_now=lambda pattern: datetime.now().strftime(pattern)
)


def _add_limit_checks(tree: nodes.Template) -> None:
    """Jinja's sandbox has no hook for loops or assignments, so each is wrapped in a filter."""
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Filter(loop.iter, "_timed", [], [], None, None, lineno=loop.lineno)
    for step in list(tree.find_all(nodes.Assign)):
        # The first two build nothing, and `_Sandbox.call` checks the result of the third.
        if not isinstance(step.node, nodes.Const | nodes.Name | nodes.Call):
            step.node = nodes.Filter(step.node, "_sized", [], [], None, None, lineno=step.lineno)


class Template:
    """A compiled chat template. `variables` are the names that it reads from outside."""

    def __init__(self, source: str, bos: str = "", eos: str = "", origin: str = "template") -> None:
        """`origin` names the template in the error for a syntax mistake."""
        self.source = source
        self._tokens = {"bos_token": bos, "eos_token": eos}
        self.eos = eos
        _start_clock()
        try:
            tree = _ENVIRONMENT.parse(source)
            self.variables = jinja2.meta.find_undeclared_variables(tree)
            self._scans = ScanCache() if rewrite_loops(tree) else None
            _add_limit_checks(tree)
            self._compiled = _ENVIRONMENT.from_string(tree.set_environment(_ENVIRONMENT))  # type: ignore[arg-type]
        except jinja2.TemplateSyntaxError as error:
            raise TemplateError(f"{origin}:{error.lineno}: {error.message}") from None
        except RecursionError:
            raise TemplateError(f"{origin}: the template is nested too deeply") from None

    def render(self, variables: dict[str, Any]) -> str:
        if not self._scans:
            return self._render(variables)
        with self._scans.rendering(variables.get("messages", [])) as scans:
            return self._render(variables | {RESUME: scans.resume})

    def _render(self, variables: dict[str, Any]) -> str:
        _start_clock()
        parts, size = [], 0
        try:
            for part in self._compiled.generate(self._tokens | variables):
                parts.append(part)
                size += len(part)
                if size > _MAX_CHARACTERS:
                    raise SecurityError("it wrote too much")
        except (SecurityError, MemoryError) as error:
            raise TemplateLimitError(f"the chat template was stopped: {error}") from None
        except Exception as error:  # a template is a foreign program, and may raise anything
            cause = " ".join(str(error).split())[:300] or type(error).__name__
            raise TemplateError(f"the chat template failed: {cause}") from None
        return "".join(parts)
