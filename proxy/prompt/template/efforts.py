"""Finding the levels of reasoning that a template knows, and the nearest to the one that is wanted."""

import re
from collections.abc import Callable

LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
EFFORT_VARIABLE = re.compile(r"\b(?:reasoning|thinking)_(?:effort|strength|level)\b")
"""The names under which templates read the level."""

_USUAL = {"low", "medium", "high"}
_NO_LEVEL = "probe-level"


def mentions(source: str, word: object) -> bool:
    """Whether a template has the word in quotes."""
    return f"'{word}'" in source or f'"{word}"' in source


def known_levels(source: str, render: Callable[[str], str | None]) -> tuple[str, ...]:
    """In ascending order. `render` gives the prompt for a level, or None if the template fails.

    What a template does with a word that is no level shows which of three kinds it is:

    - It fails. Then it knows each level that it accepts.
    - It prints the word. Then it knows the three usual levels, and any other that it mentions.
    - It falls back on one prompt. Then it knows each level that gives another. That one prompt stands
      for the level that it mentions, or else for the usual ones, but never for the extremes.
    """
    prompts = {level: text for level in LEVELS if (text := render(level)) is not None}
    mentioned = {level for level in LEVELS if mentions(source, level)}
    fallback = render(_NO_LEVEL)
    if fallback and _NO_LEVEL in fallback.lower():
        return tuple(level for level in prompts if level in _USUAL | mentioned)
    falling_back = {level for level, text in prompts.items() if text == fallback}
    unknown = falling_back - (falling_back & mentioned or _USUAL)
    return tuple(level for level in prompts if level not in unknown)


def nearest_level(wanted: str, known: tuple[str, ...]) -> str:
    """Of two that are equally near, the higher one."""
    return min(reversed(known), key=lambda level: abs(LEVELS.index(level) - LEVELS.index(wanted)))
