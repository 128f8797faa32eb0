"""Wire formats: each is one grammar file, and all that is special to a model family is in it."""

from proxy.formats.catalog import builtin_formats, drift_format, format_from_text, load_format
from proxy.formats.format import Format

__all__ = ["Format", "builtin_formats", "drift_format", "format_from_text", "load_format"]
