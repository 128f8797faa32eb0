"""The notes that the server shows a model after a rewind, to say what was wrong."""

import json
from collections.abc import Sequence

from proxy.core.schema import Schema, Violation
from proxy.core.schema.validation import json_path

NO_CALL = (
    "You cannot use tools in this reply. Answer in plain text with what you know, "
    "and say so if you lack the information."
)
MARKED_TEXT = (
    "The tags of a tool call may hold only a call. "
    "If you have the answer, write it as plain text with no tags."
)
LEAD_IN = "Answer:"
"""The start of a text reply. In the middle of a line, small models write words and not a call."""

_QUOTING = 'Write a quote inside a string as \\".'
_MAX_RULES = 3
"""How many broken rules one note lists."""
_MAX_SCHEMA = 600
"""How many characters of a schema one note quotes."""


def no_answer(withheld: str) -> str:
    """The reply for a model that gives no text. Unlike the notes, this goes to the client."""
    return (
        f"No call was made, because {withheld}."
        if withheld
        else "The model gave no answer in text."
    )


def rules(violations: Sequence[Violation]) -> str:
    return "; ".join(str(found).removeprefix("$.") for found in violations[:_MAX_RULES])


def ill_formed(name: str, cause: str) -> str:
    call = f"Your call to {name}" if name else "Your tool call"
    return (
        f"{call} could not be read{f': {cause}' if cause else ''}. Write it again, and give each "
        f"parameter once, by name. Each value must be a literal: work out any expression. {_QUOTING}"
    )


def incomplete(name: str, violations: Sequence[Violation]) -> str:
    return f"Your call to {name} was incomplete: {rules(violations)}. Write it again."


def broken_rule(name: str, violations: Sequence[Violation], *, must_call: bool) -> str:
    """Where the model is free not to call, the note warns it against changing the value.

    A model that is only asked to correct a payment of 2500, with a maximum of 500, pays 500.
    """
    told = f"{name} gave an error: {rules(violations)}."
    if must_call:
        return f"({told} Call it with valid arguments.)"
    return (
        f"({told} Never change what was asked for to make it fit. Call again only if the same "
        "thing can be written in a valid way; otherwise explain the problem in plain words.)"
    )


def not_possible(name: str, violations: Sequence[Violation]) -> str:
    return (
        f"{name} cannot be called for this: {rules(violations)}. "
        "Do not call a tool. Tell the user in plain text why it cannot be done."
    )


def must_fit(what: str, schema: Schema) -> str:
    shown = json.dumps(
        schema.options[0] if len(schema.options) == 1 else schema.node, ensure_ascii=False
    )
    return f"{what} must fit this schema: {shown[:_MAX_SCHEMA]}"


def answer_rule(path: tuple[str | int, ...], schema: Schema) -> str:
    place = json_path(tuple("*" if isinstance(step, int) else step for step in path))
    note = must_fit(f"In your JSON answer, {place}", schema)
    return f"{note} {_QUOTING}" if schema.takes_any_text else note


def broken_answer(violation: Violation) -> str:
    return f"Your JSON answer was rejected: {rules([violation])}. Write a valid one."
