"""What a request asks of a grammar, whichever dialect that is compiled to."""

import json
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from proxy.constraint.grammar.lark import Relaxed
from proxy.core.errors import RequestError
from proxy.core.request import AnswerSchema
from proxy.core.schema.defects import defects
from proxy.core.tools import Tool

ANSWER = "response_format"
"""What messages call the answer's schema, where they would otherwise name a tool."""


@dataclass(frozen=True)
class ConstraintSpec:
    """The tools that may be called, and the schema of a JSON answer. `single` allows one call only."""

    tools: tuple[Tool, ...] = ()
    answer: AnswerSchema | None = None
    single: bool = False

    @cached_property
    def key(self) -> str:
        """The cache key. It omits what does not affect the grammar, such as a tool's description."""
        tools = [(t.name, t.parameters, t.strict, t.grammar) for t in self.tools]
        answer = self.answer and (self.answer.schema, self.answer.strict)
        return json.dumps([tools, answer, self.single])


class CompiledConstraint:
    """A spec's grammars, with a list of what they do not enforce.

    A worker thread makes it. The backend caches it, so the turns of many requests read it on the event
    loop. The public fields do not change after construction.
    """

    def __init__(self, spec: ConstraintSpec) -> None:
        """Raises `RequestError` for a strict schema with a defect: no valid value can be promised."""
        self.spec = spec
        self.relaxed: list[Relaxed] = []
        """The keywords that only validation checks."""
        self.defects: list[str] = []
        """The places that nothing can check or no value can fit, such as a remote `$ref`."""
        self.streams_answer = True
        """False if an answer must be buffered, because a retry could not begin in its middle."""
        schemas = [(f"tool {t.name!r}", "tools", t.schema, t.strict) for t in spec.tools]
        if answer := spec.answer:
            schemas.append((ANSWER, ANSWER, answer.parsed, answer.strict))
        for owner, param, schema, strict in schemas:
            for defect in defects(schema):
                if strict:
                    message = f"{owner}: {defect}, so it cannot be strict"
                    raise RequestError(message, param, "unsupported_schema")
                self.defects.append(f"{owner}: {defect}")

    def warm(self) -> None:
        """Compile the grammar for a required call while the request is prepared, before its turn."""


class Masking(Enum):
    """How far into a call a token that the grammar refuses is masked. Beyond that, it stands."""

    NAME = auto()
    """Up to the tool's name where a call must come, and otherwise not at all."""
    KEYS = auto()
    """Up to the first value. This is for a call that is being retried."""
    VALUES = auto()
    """Throughout. This is the last resort, for a call that must be made and must be valid."""
