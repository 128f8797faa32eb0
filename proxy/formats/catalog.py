"""Where formats come from: the grammar files that ship with the package, or the user's own."""

import difflib
import os
from functools import cache, lru_cache
from pathlib import Path

from proxy.core.errors import FormatError
from proxy.formats.format import Format
from proxy.formats.loader import parse_format, read_format

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, beside it in a checkout.
GRAMMARS = next(
    path for root in (_PACKAGE, _PACKAGE.parent) if (path := root / "grammars").is_dir()
)


@cache
def builtin_formats() -> dict[str, Format]:
    paths = sorted(GRAMMARS.glob("*.lark"), key=lambda path: path.stem)
    return {path.stem: read_format(path, GRAMMARS) for path in paths}


@cache
def drift_format() -> Format:
    """The call syntax that belongs to no family, and that models of any family may drift into."""
    return read_format(GRAMMARS / "shared" / "drift.lark", GRAMMARS)


def load_format(name: str | os.PathLike[str]) -> Format:
    """A format by its name, or from a grammar file."""
    formats = builtin_formats()
    if isinstance(name, str) and name in formats:
        return formats[name]
    path = Path(name).expanduser()
    if path.is_file():
        return _user_format(path, path.resolve(), path.stat().st_mtime_ns)
    if path.suffix == ".lark" or len(path.parts) > 1:
        raise FormatError(f"no such grammar file: {path}")
    close = difflib.get_close_matches(str(name).lower(), formats, n=1)
    advice = f"did you mean {close[0]!r}?" if close else "`toolcall-proxy formats` lists them"
    raise FormatError(f"unknown format {str(name)!r}; {advice}")


def format_from_text(name: str, source: str) -> Format:
    """A format from the text of a grammar file that is not on disk."""
    return parse_format(name, source, GRAMMARS)


@lru_cache(maxsize=16)
def _user_format(path: Path, _location: Path, _modified: int) -> Format:
    """The unused arguments are part of the cache key, so a file that was edited is loaded again."""
    return read_format(path, GRAMMARS)
