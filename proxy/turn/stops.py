"""A client's stop strings, in text that arrives in pieces."""

from collections.abc import Iterable


class StopFilter:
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
        held, self._held = self._held, ""
        return held
