"""Showing each step, and asking the user."""

import sys
import textwrap
from getpass import getpass

from rich.console import Console
from rich.text import Text

from proxy.support.client import Answer
from proxy.support.files import printable

_MAX_RESULT_CHARACTERS = 2000
"""How much of a tool's result is shown. The model still gets all of it."""


class Terminal:
    """The agent's console. With `yes`, it approves every call.

    All text passes through `printable`, so that neither a model nor a tool can send escape sequences
    to the user's terminal.
    """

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
        """A call is never shortened, since the user must see all that they approve."""
        self._show(f"  call {name} {arguments}".replace("\n", "\\n"), "cyan")

    def result(self, text: str, seconds: float) -> None:
        shown, hidden = text[:_MAX_RESULT_CHARACTERS], len(text) - _MAX_RESULT_CHARACTERS
        more = f"\n({hidden} more characters)" if hidden > 0 else ""
        self._show(f"  result, after {seconds:.1f} s:\n{textwrap.indent(shown + more, '  | ')}")

    def notice(self, text: str) -> None:
        self._show(text, "yellow")

    def approves(self, name: str, concern: str) -> bool:
        if self._yes:
            return True
        if not _can_ask():
            self.notice(f"  Declined: {concern}, and there is no terminal to ask. See --yes.")
            return False
        try:
            question = printable(f"  Run {name} ({concern})? [y/N] ")
            return input(question).strip().lower() in ("y", "yes")
        except EOFError:
            return False

    def ask(self, question: str, default: str | None, *, hidden: bool = False) -> str | None:
        """What the user types, or else the default. None if there is no default and no user."""
        if not _can_ask():
            return default
        hint = f" [{'***' if hidden else default}]" if default else ""
        prompt = printable(f"{question.rstrip(': ')}{hint}: ")
        try:
            return (getpass(prompt) if hidden else input(prompt)) or default or ""
        except EOFError:
            return default

    def pick(self, question: str, labels: dict[str, str], default: str | None) -> str | None:
        """As `ask`, for one of the keys of `labels`. The user types the key or its number."""
        if not _can_ask():
            return default
        numbered = {str(number): value for number, value in enumerate(labels, 1)}
        for number, value in numbered.items():
            self._show(f"  {number}. {value}  {labels[value]}".rstrip())
        while (answer := self.ask(question, default)) not in (None, default, *labels):
            if answer in numbered:
                return numbered[answer]
            self.notice(f"Type a number from 1 to {len(numbered)}.")
        return answer

    def _show(self, text: str, style: str = "") -> None:
        self._console.print(Text(printable(text), style))


def _can_ask() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())
