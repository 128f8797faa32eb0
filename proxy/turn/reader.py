"""The generated text on its way to events."""

from proxy.core.events import Event, FinishReason
from proxy.drivers import Piece
from proxy.formats import Format
from proxy.parsing import AnswerReader, Scanner
from proxy.turn.roles import RoleTokenFilter


class TurnReader:
    """Owns the parser and the filters around it. None can go back, so a `Rewind` makes a new one."""

    def __init__(
        self, scanner: Scanner, answer: AnswerReader | None, roles: frozenset[str], format: Format
    ) -> None:
        self.scanner = scanner
        self.answer = answer
        self._roles = RoleTokenFilter(roles, format)

    @property
    def saw_role_token(self) -> bool:
        return self._roles.ended

    def replay(self, text: str) -> list[Event]:
        """For text that the turn already holds, and that the client may have."""
        events = self._checked(self.scanner.feed(text))
        if self.answer:
            self.answer.settle_all()
        return events

    def feed(self, piece: Piece) -> list[Event]:
        events: list[Event] = []
        self._roles.feed(
            piece.text, lambda text: events.extend(self.scanner.feed(text)), self._is_text
        )
        return self._checked(events)

    def finish(self, reason: FinishReason) -> list[Event]:
        return self._checked(self.scanner.finish(reason))

    def _is_text(self) -> bool:
        """Whether a role token would only be text here."""
        if self.answer:
            self.answer.advance()
        in_answer = self.answer is not None and self.answer.in_value
        return self.scanner.in_value or self.scanner.thinking or in_answer

    def _checked(self, events: list[Event]) -> list[Event]:
        if self.answer:
            self.answer.advance()
        return events
