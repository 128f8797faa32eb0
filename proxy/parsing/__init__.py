"""Text in, events out. Parsing has no I/O and no clock, and it names no model family.

Other packages import from this module only. They feed a `Scanner`, and may ask it where it stands.

Each folder calls the next:

- text/ splits the turn into reasoning, prose and places where a call may begin.
- find/ tries the grammars at such a place, and emits the calls that count.
- block/ reads a block of calls by one grammar, and repairs its markers.
- values/ rewrites each literal as JSON.

All of them are generators that share one cursor. source.py explains that, and is the place to start.
parser.py is the library's face, and answer.py checks an answer that must be JSON. calls_in_text.py
looks in a finished answer for calls that were taken for text.

Nothing here has a lock, so one thread at a time feeds a scanner and reads its state. The turn's is
fed on the event loop. The guide has a second one, which is made on a worker thread and fed on the
engine thread. What is cached (`markers`, `entries_of`, `headers_of`) never changes, and is shared.
"""

from proxy.parsing.answer import AnswerReader
from proxy.parsing.block.calls import OpenCall
from proxy.parsing.block.record import Attempt, is_attempt
from proxy.parsing.calls_in_text import call_in_text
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
    "call_in_text",
    "is_attempt",
]
