"""Formats: how each model family writes tool calls and reasoning.

A format is one grammar file, and no Python code names a family. `loader` finds the file and turns it
into a `Format`, whose rules are trees of the nodes in `rules`. The parser follows those rules through
the `automaton`, the constraint compiles them, and `writing` uses them to write calls.

All threads share a format without a lock. Its automaton only gains states, and the worst that a race
can do is build an equivalent state twice.
"""

from proxy.formats.format import Format
from proxy.formats.loader import builtin_formats, drift_format, format_from_text, load_format

__all__ = ["Format", "builtin_formats", "drift_format", "format_from_text", "load_format"]
