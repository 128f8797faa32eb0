"""Text in, events out. Parsing has no I/O and no clock, and it names no model family.

Other packages import from this module only. They feed a `Scanner`, and may ask it where it stands.
"""

from proxy.parsing.answer import AnswerReader
from proxy.parsing.attempts import Attempt, Opening, Stage, is_attempt
from proxy.parsing.calls import OpenCall
from proxy.parsing.parser import Parser
from proxy.parsing.scanner import PROMPT_END, Scanner
from proxy.parsing.spans import Span, SpanScanner

__all__ = [
    "PROMPT_END",
    "AnswerReader",
    "Attempt",
    "OpenCall",
    "Opening",
    "Parser",
    "Scanner",
    "Span",
    "SpanScanner",
    "Stage",
    "is_attempt",
]
