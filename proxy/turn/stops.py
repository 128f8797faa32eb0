"""A client's stop strings, in text that arrives in pieces."""

from collections.abc import Iterable


class StopFilter:
    """Cuts one turn's text at the first stop string. It runs on the event loop.

    `_held` is the end of the text so far if that could be the start of a stop string: with the stop
    string `END`, feeding `the EN` returns `the `. Once `found` is set, no more text comes out.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.found: str | None = None

    def feed(self, text: str) -> str:
        """The text that is certainly before any stop string."""
        if not self._stops or self.found:
            return "" if self.found else text
        text, self._held = self._held + text, ""
        hits = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if hits:
            _, at, self.found = min(hits)
            return text[:at]
        earliest = max(0, len(text) - max(map(len, self._stops)))
        for at in range(earliest, len(text)):
            if any(stop.startswith(text[at:]) for stop in self._stops):
                text, self._held = text[:at], text[at:]
                break
        return text

    def flush(self) -> str:
        """The text that was held back, for when no more can follow it."""
        held, self._held = self._held, ""
        return held
