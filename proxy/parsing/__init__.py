"""Text in, events out. Parsing has no I/O and no clock, and it names no model family.

Other packages import from this module only. They feed a `Scanner`, and may ask it where it stands.

The text passes through these layers, each of which calls the next:

- scanner.py splits the turn into reasoning, text and places where a call may begin.
- finder.py tries the grammars at such a place, and delivery.py emits the calls that count.
- block.py reads a block of calls by one grammar, and repairs its markers.
- call_object.py, arguments.py and raw.py read the arguments into an `OpenCall`, and values.py
  rewrites each literal as JSON.

All of them are generators that share one cursor. source.py explains that, and is the place to start.
"""

from proxy.parsing.answer import AnswerReader
from proxy.parsing.block.calls import OpenCall
from proxy.parsing.block.record import Attempt, is_attempt
from proxy.parsing.parser import Parser
from proxy.parsing.source import Part
from proxy.parsing.text.prose import Span
from proxy.parsing.text.scanner import PROMPT_END, Scanner, SpanScanner

__all__ = [
    "PROMPT_END",
    "AnswerReader",
    "Attempt",
    "OpenCall",
    "Parser",
    "Part",
    "Scanner",
    "Span",
    "SpanScanner",
    "is_attempt",
]
