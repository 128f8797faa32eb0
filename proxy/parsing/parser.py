"""The parser as a library."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from proxy.core.events import Event, FinishReason
from proxy.core.tools import read_tools
from proxy.formats import load_format
from proxy.parsing.text.scanner import Scanner


class Parser:
    """Splits one model answer into text, reasoning and tool calls, as it arrives.

    `format` is a format's name or the path of a grammar file. `tools` are the declared tools, in
    OpenAI's shape or as bare functions. `prompt_end` is how the prompt ends, which tells whether
    the answer begins inside a reasoning block.

    A parser holds the state of one answer. It has no locks, so feed it from one thread at a time.
    """

    def __init__(
        self,
        format: str | os.PathLike[str],
        tools: Iterable[Mapping[str, Any]] | None,
        prompt_end: str = "",
        *,
        stream_arguments: bool = False,
    ) -> None:
        self._scanner = Scanner(
            load_format(format), read_tools(tools), prompt_end, stream_arguments=stream_arguments
        )

    def feed(self, text: str) -> list[Event]:
        """The events that `text` completes. Any split of an answer gives the same result."""
        return self._scanner.feed(text)

    def finish(self, reason: FinishReason = "stop") -> list[Event]:
        """The remaining events. After `"length"`, an open call is dropped and never completed."""
        return self._scanner.finish(reason)
