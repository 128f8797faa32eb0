"""Other spellings of a call, which a request can choose with one of the template's own variables."""

import re
from collections.abc import Iterator
from dataclasses import replace

from proxy.prompt.render.renderer import RESERVED
from proxy.prompt.template.learning.grammar import Rules, alternatives, split_terms
from proxy.prompt.template.learning.layout import CALLING, Layout
from proxy.prompt.template.learning.turns import Renderer, UnlearnableError
from proxy.prompt.template.sandbox import Template

_COMPARED = re.compile(r"""\b(\w{1,60})\s*[=!]=\s*['"]([\w-]{1,30})['"]""")
"""A comparison such as `style == 'typed'`."""
_COPIED = re.compile(r"\bset\s+(\w{1,60})\s*=\s*(\w{1,60})")
"""An assignment such as `set style = call_style`."""
_MAX_TRIED = 24
_MAX_VARIANTS = 3
"""At most `_MAX_TRIED` settings are rendered, and at most this many new spellings are returned."""


def variants(renderer: Renderer, layout: Layout) -> Iterator[Renderer]:
    """A renderer for each setting under which the template writes a call differently."""
    default = renderer.turn(CALLING)
    seen = {layout.block(default.output) if default else ""}
    for name, value in _settings(renderer.template)[:_MAX_TRIED]:
        variant = replace(renderer, options={name: value})
        turn = variant.turn(CALLING)
        if turn and (block := layout.block(turn.output)) not in seen and len(seen) <= _MAX_VARIANTS:
            seen.add(block)
            yield variant


def _settings(template: Template) -> list[tuple[str, str]]:
    """Pairs of a variable and a string that the template compares it, or a copy of it, with."""
    own = template.variables - set(RESERVED)
    names = {copy: name for copy, name in _COPIED.findall(template.source) if name in own}
    names |= {name: name for name in own}
    compared = _COMPARED.findall(template.source)
    return list(dict.fromkeys((names[name], value) for name, value in compared if name in names))


def merged(spellings: list[Rules]) -> Rules:
    """Rules that read all these spellings of a call, and write the first."""
    rules: Rules = {}
    for name in dict.fromkeys(name for spelling in spellings for name in spelling):
        bodies = list(dict.fromkeys(spelling[name] for spelling in spellings if name in spelling))
        if len(bodies) > 1 and name not in ("call", "argument"):
            raise UnlearnableError(f"its settings differ in the rule `{name}`")
        rules[name] = alternatives(list(map(split_terms, bodies))) if bodies[1:] else bodies[0]
    return rules
