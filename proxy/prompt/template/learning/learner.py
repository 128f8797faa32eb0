"""From a template to a grammar file that has passed the acceptance probes."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from proxy.core.errors import FormatError
from proxy.formats import Format, format_from_text
from proxy.prompt.render.renderer import RESERVED, Renderer
from proxy.prompt.template.learning.acceptance import Examiner, round_trips
from proxy.prompt.template.learning.calls import CallLearner
from proxy.prompt.template.learning.grammar import Rules, alternatives, grammar_file, split_terms
from proxy.prompt.template.learning.layout import TurnLayout, learn_layout
from proxy.prompt.template.learning.turns import TurnRenderer, UnlearnableError
from proxy.prompt.template.probes import CALLING
from proxy.prompt.template.sandbox import Template

_NAME = "learned"

_COMPARED = re.compile(r"""\b(\w{1,60})\s*[=!]=\s*['"]([\w-]{1,30})['"]""")
"""A comparison such as `style == 'typed'`."""
_COPIED = re.compile(r"\bset\s+(\w{1,60})\s*=\s*(\w{1,60})")
"""An assignment such as `set style = call_style`."""
_MAX_TRIED = 24
_MAX_VARIANTS = 3
"""At most `_MAX_TRIED` settings are rendered, and at most this many new spellings are returned."""


@dataclass(frozen=True)
class Learned:
    format: Format
    source: str
    """The grammar file."""


def examiner_for(renderer: Renderer, control_tokens: Collection[str]) -> Examiner:
    """An examiner of the renderer's template. Its deadline starts now, so it must be used at once."""
    if not renderer.quirks.native_calls:
        raise UnlearnableError("it writes no calls")
    # Text and calls are passed together, since we want to see what the template itself does.
    quirks = replace(renderer.quirks, text_with_calls="content")
    turns = TurnRenderer(renderer.template, renderer.format, quirks)
    return Examiner(turns, learn_layout(turns, control_tokens))


def learn_grammar(examiner: Examiner) -> Learned:
    """Learn the default spelling, and then add each variant with which all probes still pass."""
    layout = examiner.layout
    calls = CallLearner(examiner.renderer, layout)
    spellings, examiners = [calls.rules()], [examiner]
    with_stops = replace(layout, stops=(*layout.stops, *calls.stops))
    learned = _accept(grammar_file(spellings[0], with_stops), examiners)
    for renderer in _variants(examiner.renderer, layout):
        with suppress(UnlearnableError):  # a variant that fails is simply left out
            rules, added = CallLearner(renderer, layout).rules(), Examiner(renderer, layout)
            source = grammar_file(_merged([*spellings, rules]), with_stops)
            learned = _accept(source, [*examiners, added])
            spellings.append(rules)
            examiners.append(added)
    return learned


def _accept(source: str, examiners: list[Examiner]) -> Learned:
    """The grammar `source`, loaded. Raises `UnlearnableError` unless it passes every examiner."""
    try:
        format = format_from_text(_NAME, source)
    except FormatError as error:
        raise UnlearnableError(f"a grammar file cannot describe its calls ({error})") from None
    for examiner in examiners:
        if subject := examiner.first_failure(format):
            raise UnlearnableError(
                f"the grammar that its calls suggest does not read back {subject}"
            )
    if not round_trips(format):
        raise UnlearnableError("the grammar that its calls suggest cannot write them")
    return Learned(format, source)


def _variants(renderer: TurnRenderer, layout: TurnLayout) -> Iterator[TurnRenderer]:
    """A renderer for each other spelling of a call that a request can choose with a variable."""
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


def _merged(spellings: list[Rules]) -> Rules:
    """Rules that read all these spellings of a call, and write the first."""
    rules: Rules = {}
    for name in dict.fromkeys(name for spelling in spellings for name in spelling):
        bodies = list(dict.fromkeys(spelling[name] for spelling in spellings if name in spelling))
        if len(bodies) > 1 and name not in ("call", "argument"):
            raise UnlearnableError(f"its settings differ in the rule `{name}`")
        rules[name] = alternatives(list(map(split_terms, bodies))) if bodies[1:] else bodies[0]
    return rules
