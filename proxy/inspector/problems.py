"""What went wrong with a turn, in the order in which the page leads with it."""

from collections.abc import Iterator
from dataclasses import dataclass

from proxy.core.events import RepairKind
from proxy.inspector.conversations import one_line
from proxy.inspector.output import SERIOUS
from proxy.turn.events import Finished
from proxy.turn.snapshot import TurnSnapshot
from proxy.turn.trace import Repaired

_MISSED_TOKENS = 256
"""A request that prefills this many of its predecessor's tokens again has missed the cache."""


@dataclass(frozen=True)
class Problem:
    """`label` stands in the list, and `text` at the top of the request's page."""

    label: str
    text: str
    fatal: bool = False
    """Whether the client got an error."""


@dataclass(frozen=True)
class Previous:
    """The request before a turn's own, in the same conversation."""

    id: int
    prompt_tokens: int
    calls_digest: int


def ending(
    turn: TurnSnapshot, status: str, finished: Finished | None, error: str
) -> Iterator[Problem]:
    """A turn that the server ended as a loop has a repair that says so."""
    generated = turn.usage.completion_tokens
    if status == "failed":
        yield Problem("failed", error[:2000], fatal=True)
    elif status == "cancelled":
        when = f"after {generated:,} tokens" if generated else "before the first token"
        yield Problem("cancelled", f"The client hung up {when}.")
    elif finished and finished.context_is_full:
        yield Problem("context full", f"The context was full after {generated:,} tokens.")
    elif status == "length" and RepairKind.LOOP not in turn.counts:
        if turn.max_tokens:
            text = f"The answer was cut off at its limit of {turn.max_tokens:,} tokens"
            is_reasoning = turn.spans and turn.spans[-1][2] == "reasoning"
            where = ", while the model was still reasoning" if is_reasoning else ""
            yield Problem("token limit", f"{text}{where}.")
    elif finished and status == "stop" and not (turn.has_spoken or finished.stop_string):
        yield Problem("empty", "The model ended its turn with neither text nor a call.")


def serious_repairs(turn: TurnSnapshot) -> Iterator[Problem]:
    """One for each kind, with the detail of its first repair."""
    details = {}
    for entry in reversed(turn.entries):
        if isinstance(entry, Repaired):
            details[entry.kind] = entry.detail
    for kind, count in turn.counts.items():
        if kind == RepairKind.CALL_AS_TEXT:
            yield Problem("call as text", one_line(details[kind]))
        elif kind in SERIOUS:
            more = f" (and {count - 1:,} more)" if count > 1 else ""
            yield Problem(kind, one_line(details[kind]) + more)


def against(previous: Previous, turn: TurnSnapshot, calls_digest: int) -> Iterator[Problem]:
    """With an upstream, 0 cached tokens may only mean that it has not said how many."""
    if calls_digest and calls_digest == previous.calls_digest:
        yield Problem(
            "repeated", f"The model made the very same calls as in request {previous.id}."
        )
    usage = turn.usage
    again = min(previous.prompt_tokens, usage.prompt_tokens) - usage.cached_tokens
    if again >= _MISSED_TOKENS and (usage.cached_tokens or turn.has_started):
        text = (
            f"This request continues request {previous.id}, whose prompt had "
            f"{previous.prompt_tokens:,} tokens, but only {usage.cached_tokens:,} came from the cache."
        )
        yield Problem("cache miss", text)
