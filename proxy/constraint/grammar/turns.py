"""The start rule for a turn that must be calls or a JSON answer."""

from proxy.constraint.grammar.lark import ANYTHING, LarkBuilder, one_of
from proxy.constraint.grammar.tags import marker
from proxy.formats import Format
from proxy.formats.writing import write_calls

_MAX_FRAMES = 3
"""How many markers may stand between two messages. With no bound, a model could repeat them for ever."""


def turn_rule(
    lark: LarkBuilder,
    format: Format,
    calls: str | None,
    answer: str | None,
    *,
    single: bool,
    may_think: bool,
) -> str:
    """A few frames, and then blocks of `calls`, the `answer` or, with `may_think`, reasoning.

    Reasoning is its opener and then any text, since the guide releases the matcher there.
    """

    def opening(text: str, then: str = "") -> str:
        # The lexer never backtracks. So if a call's first marker is a prefix of this one, the prefix
        # must be the same terminal in both.
        text = text.lstrip()
        for shared in format.automaton.start.markers:
            if text.startswith(shared) and (rest := text.removeprefix(shared)):
                return f"({marker(lark, shared)} {lark.terminal(f'{lark.marker(rest)} {then}')})"
        return lark.terminal(f"{lark.space}? {lark.marker(text)} {then}")

    def up_to(most: int, texts: tuple[str, ...]) -> str:
        return f"{lark.rule(one_of(map(opening, texts)))}{{0,{most}}}" if texts else ""

    ways = [f"({calls} {up_to(_MAX_FRAMES, format.frames)})" + "+" * (not single)] if calls else []
    if answer:
        ending = up_to(_MAX_FRAMES, format.text.closers + format.frames)
        opener = up_to(1, _unlike_a_call(format, format.text.openers))
        # A model that wanted to write prose would stall in any more whitespace than this.
        gap = lark.terminal(r"/[ \n]{1,2}/")
        ways.append(f"({opener} {gap}? {answer} {ending} {gap}?)")
    if may_think:
        openers = _unlike_a_call(format, format.reasoning.openers)
        ways += [opening(opener, ANYTHING) for opener in openers]
    lone_closers = format.reasoning.closers if may_think else ()
    return f"{up_to(_MAX_FRAMES, format.frames + lone_closers)} {one_of(ways)}"


def _unlike_a_call(format: Format, openers: tuple[str, ...]) -> tuple[str, ...]:
    """The openers that do not begin with a call's first word, or all of them if each one does.

    The lexer would follow such an opener past that word, and could not return to the call.
    """
    head = write_calls(format, [("", {})]).split()[0]
    return tuple(text for text in openers if not text.startswith(head)) or openers
