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
"""The owner of what is relaxed in the answer's schema."""


@dataclass(frozen=True)
class ConstraintSpec:
    """What is enforced. `single` allows one call only."""

    tools: tuple[Tool, ...] = ()
    answer: AnswerSchema | None = None
    single: bool = False

    @cached_property
    def key(self) -> str:
        """Equal for demands that compile alike."""
        tools = [(t.name, t.parameters, t.strict, t.grammar) for t in self.tools]
        answer = self.answer and (self.answer.schema, self.answer.strict)
        return json.dumps([tools, answer, self.single])


class CompiledConstraint:
    """A demand's grammars, with what they leave to validation and what nothing can check."""

    def __init__(self, spec: ConstraintSpec) -> None:
        """Refuses a strict schema for which no valid value can be promised."""
        self.spec = spec
        self.relaxed: list[Relaxed] = []
        self.defects: list[str] = []
        self.streams_answer = True
        """Whether a generation can go on in the middle of an answer, and still be held to it."""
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
        """Compile now what a required call will need, where that holds up no other request."""


class Masking(Enum):
    """How far into a call the grammar decides against the model."""

    NAME = auto()
    """Up to the tool's name where a call must come, and otherwise not at all."""
    KEYS = auto()
    """Up to the first value, which is for a call that is written a second time."""
    VALUES = auto()
    """Throughout, which is the last resort for a call that must be made and must be valid."""
