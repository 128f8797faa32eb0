"""Formats: how each model family writes tool calls and reasoning.

A format is one grammar file, and no Python code names a family. `catalog` finds the file, and
`loader` turns it into a `Format`, whose rules are trees of the nodes in `rules`. The parser follows
those rules through the `automaton`, the constraint compiles them, and `writing` uses them to write
calls.
"""

from proxy.formats.format import Format
from proxy.formats.loader import builtin_formats, drift_format, format_from_text, load_format

__all__ = ["Format", "builtin_formats", "drift_format", "format_from_text", "load_format"]
