"""What the server says: the notes that tell a model what was wrong, and two replies for the client."""

import difflib
import json
from collections.abc import Sequence
from typing import Any

from proxy.core.schema import Schema, Violation
from proxy.prompt.render.builder import answer_outline
from proxy.turn.policy.faults import Fault, FaultKind

NO_CALL = (
    "You cannot use tools in this reply. Answer in plain text with what you know, "
    "and say so if you lack the information."
)
MARKED_TEXT = (
    "(If a tool can help, call it: the tags of a call may hold no other words. "
    "If none is needed, answer in plain text with no tags.)"
)
EMPTY = "(Your reply was empty. Call a tool if you need one, and otherwise answer in plain text.)"
DOUBTFUL = (
    "A value in your tool call has two readings. Write the call again. In a quoted string, "
    r"write a backslash as \\. Close each value once, and with the right tag."
)
LOOP = (
    "You were repeating the same text many times inside one value. "
    "Do so only if the task needs it, and stop as soon as there is enough."
)
LEAD_IN = "Answer:"
"""The start of a text reply. In the middle of a line, small models write words and not a call."""
NO_ANSWER = "The model gave no answer in text."
"""A reply for the client, like that of `withheld`."""

_QUOTING = r"In a quoted string, write a quote as \" and a backslash as \\."
_MAX_RULES = 3
"""How many broken rules one note lists."""
_MAX_NAMES = 12
_MAX_SHOWN = 200
"""How many characters of a value or a rule are quoted."""
_WHY = {
    "maximum": "is greater than the maximum of {}",
    "minimum": "is less than the minimum of {}",
    "exclusiveMaximum": "is not less than {}",
    "exclusiveMinimum": "is not greater than {}",
    "multipleOf": "is not a multiple of {}",
    "maxLength": "is longer than the maximum of {} characters",
    "minLength": "is shorter than the minimum of {} characters",
    "maxItems": "has more than the maximum of {} items",
    "minItems": "has fewer than the minimum of {} items",
    "uniqueItems": "has the same item twice",
    "enum": "is not one of {}",
    "const": "is not {}",
    "pattern": "does not match the pattern {}",
    "type": "is not of the type {}",
}


def withheld(fault: Fault) -> str:
    if fault.kind is FaultKind.ANSWERED:
        why = "it has been made already"
    elif fault.kind is FaultKind.UNDECLARED:
        why = "it is not allowed here" if fault.tool else "there is no such tool"
    else:
        why = _in_words(fault.violations)
    return f"The call to {fault.name[:_MAX_SHOWN]} was not made, because {why}."


def _in_words(violations: Sequence[Violation]) -> str:
    """The broken rules in plain words, which a model may also pass on to its user."""
    return ", and ".join([*dict.fromkeys(map(_explained, violations))][:_MAX_RULES])


def _explained(broken: Violation) -> str:
    """One broken rule in words, such as "item 2 of tags is 7, which is not of the type string"."""
    steps = (f"item {step + 1}" if isinstance(step, int) else step for step in broken.path[::-1])
    place = " of ".join(steps)
    if broken.keyword == "required":
        missing = " and ".join(key for key in broken.rule if key not in broken.value)
        return f"no value was given for {missing}" + f" in {place}" * bool(place)
    if why := _WHY.get(broken.keyword):
        rule = " or ".join(broken.rule) if broken.keyword == "type" else _shown(broken.rule)
        return f"{place or 'the value'} is {_shown(broken.value)}, which {why.format(rule)}"
    message = broken.message[0].lower() + broken.message[1:]
    return f"{place} is not valid: {message}" if place else message


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text[:_MAX_SHOWN] + "..." * (len(text) > _MAX_SHOWN)


def ill_formed(name: str, cause: str) -> str:
    call = f"Your call to {name}" if name else "Your tool call"
    because = f": {cause}" if cause and not cause.endswith("could not be read") else ""
    return (
        f"{call} could not be read{because}. Write it again, and give each "
        f"parameter once, by name. Each value must be a literal: work out any expression. {_QUOTING}"
    )


def undeclared(name: str, allowed: list[str], *, must_call: bool) -> str:
    """Of many tools, those with the most similar names are listed."""
    if len(allowed) > _MAX_NAMES:
        allowed = [*difflib.get_close_matches(name, allowed, _MAX_NAMES, 0), "and others"]
    told = f"There is no tool {name[:_MAX_SHOWN]} for you to call. You have: {', '.join(allowed)}."
    if must_call:
        return f"({told})"
    return f"({told} Call one only if it does what you meant; otherwise answer in plain words.)"


def incomplete(name: str, violations: Sequence[Violation], *, must_call: bool) -> str:
    told = f"Your call to {name} was incomplete: {_in_words(violations)}. Write it again"
    if must_call:
        return f"{told}."
    return f"{told}. If you cannot know a value, do not make it up, but ask for it."


def broken_rule(name: str, violations: Sequence[Violation], *, must_call: bool) -> str:
    """Where the model is free not to call, the note warns it against changing the value.

    A model that is only asked to correct a payment of 2500, with a maximum of 500, pays 500.
    """
    told = f"{name} gave an error: {_in_words(violations)}."
    if must_call:
        return f"({told} Call it with valid arguments.)"
    return (
        f"({told} Never change what was asked for to make it fit. Call again only if the same "
        "thing can be written in a valid way; otherwise explain the problem in plain words.)"
    )


def not_possible(name: str, violations: Sequence[Violation]) -> str:
    return (
        f"{name} cannot be called for this: {_in_words(violations)}. "
        "Do not call a tool. Tell the user in plain text why it cannot be done."
    )


def call_needed(said: str, only_tool: str | None) -> str:
    if only_tool:
        return f"(Your reply must be a call to {only_tool}, and no text.)"
    return (
        f"({_you_said(said)}Your reply must be a tool call, and no text. Do not repeat a call "
        "that you have made. If the task is done, call the tool that gives the final result.)"
    )


def answered(name: str) -> str:
    return f"(That call to {name} is done, and must not be made again. Call another tool.)"


def repeated(names: str, count: int) -> str:
    return (
        f"(You have got this result from {names} {count} times. If it says that something is still "
        "running, you may keep checking. Otherwise the same call will bring nothing new: "
        "make another, or answer in plain words.)"
    )


def answer_needed(said: str) -> str:
    what = "Give that same answer" if said else "Answer"
    return f"({_you_said(said)}{what} as JSON that fits the schema, and write nothing else.)"


def _you_said(said: str) -> str:
    return f'You answered: "{said}" ' if said else ""


def broken_answer(violation: Violation, schema: Schema) -> str:
    note = f"Your JSON answer was rejected: {_in_words([violation])}. Write a valid one."
    if violation.keyword in ("required", "additionalProperties") and not violation.path:
        return note + answer_outline(schema)
    return note if violation.keyword else f"{note} {_QUOTING}"
