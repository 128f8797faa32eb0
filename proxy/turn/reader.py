"""Turns generated pieces into events, through the role token filter and the parser."""

from proxy.core.events import Event, FinishReason
from proxy.drivers import Piece
from proxy.formats import Format
from proxy.parsing import AnswerReader, SpanScanner
from proxy.prompt.template.delimiters import RoleTokenFilter


class TurnReader:
    """Owns the parser, the role token filter before it, and the reader of a JSON answer after it.

    `answer` is None unless the request has a `response_format`, and is advanced whenever `scanner`
    has been fed. None of the three can roll back, so each rewind makes a new `TurnReader` and replays
    the text. It runs on the event loop.
    """

    def __init__(
        self,
        scanner: SpanScanner,
        answer: AnswerReader | None,
        roles: frozenset[str],
        format: Format,
    ) -> None:
        self.scanner = scanner
        self.answer = answer
        self._roles = RoleTokenFilter(roles, format)

    @property
    def saw_role_token(self) -> bool:
        return self._roles.ended

    def replay(self, text: str, sent: int) -> list[Event]:
        """Parse text that the turn already holds. The client may have it, up to the position `sent`."""
        events = self._advance_answer(self.scanner.feed(text))
        if self.answer:
            self.answer.settle(sent)
        return events

    def feed(self, piece: Piece) -> list[Event]:
        events: list[Event] = []
        self._roles.feed(
            piece.text,
            lambda text: events.extend(self.scanner.feed(text)),
            self._role_token_is_text,
        )
        return self._advance_answer(events)

    def finish(self, reason: FinishReason) -> list[Event]:
        return self._advance_answer(self.scanner.finish(reason))

    def _role_token_is_text(self) -> bool:
        """Inside a value or reasoning, a role token is a quotation and does not end the turn."""
        if self.answer:
            self.answer.advance()
        in_answer = self.answer is not None and self.answer.in_value
        return self.scanner.in_value or self.scanner.thinking or in_answer

    def _advance_answer(self, events: list[Event]) -> list[Event]:
        if self.answer:
            self.answer.advance()
        return events
