"""Showing each step, and asking the user."""

import sys
import textwrap

from rich.console import Console
from rich.text import Text

from proxy.support.client import Answer
from proxy.support.files import printable

_SHOWN = 2000


class Terminal:
    def __init__(self, *, yes: bool) -> None:
        self._yes = yes
        self._console = Console(highlight=False, soft_wrap=True)

    def step(self, number: int, answer: Answer) -> None:
        usage = answer.usage
        tokens = f"{usage.get('prompt_tokens', '?')} prompt tokens ({answer.cached} cached)"
        generated = f"{usage.get('completion_tokens', '?')} generated"
        self._show(f"Step {number}: {tokens}, {generated}, {answer.seconds:.1f} s", "bold")
        for text, style in (
            (answer.reasoning, "dim italic"),
            (answer.text if answer.calls else "", ""),
        ):
            if text.strip():
                self._show(textwrap.indent(text.strip(), "  | "), style)

    def call(self, name: str, arguments: str) -> None:
        """In full, since this is what the user approves."""
        self._show(f"  call {name} {arguments}".replace("\n", "\\n"), "cyan")

    def result(self, text: str, seconds: float) -> None:
        more = f"\n({len(text) - _SHOWN} more characters)" if len(text) > _SHOWN else ""
        self._show(
            f"  result, after {seconds:.1f} s:\n{textwrap.indent(text[:_SHOWN] + more, '  | ')}"
        )

    def notice(self, text: str) -> None:
        self._show(text, "yellow")

    def approves(self, name: str) -> bool:
        if self._yes:
            return True
        if not sys.stdin or not sys.stdin.isatty():
            self.notice(
                "  Declined: it is not marked read-only, and there is no terminal to ask. See --yes."
            )
            return False
        try:
            return input(printable(f"  Run {name}? [y/N] ")).strip().lower() in ("y", "yes")
        except EOFError:
            return False

    def _show(self, text: str, style: str = "") -> None:
        self._console.print(Text(printable(text), style))
