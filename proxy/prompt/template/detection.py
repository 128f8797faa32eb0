"""Detecting a model's format from its chat template. docs/formats.md lists the steps in order.

The best evidence is a format that parses the probe calls that the template itself has written. If
no built-in format does so exactly, one is learned. Mere markers in the template or the vocabulary
come last.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from proxy.core.events import RepairKind
from proxy.formats import Format, builtin_formats, load_format
from proxy.formats.rules import is_tag
from proxy.prompt.render.renderer import Renderer
from proxy.prompt.template.learning import (
    Examiner,
    Learned,
    UnlearnableError,
    examiner_for,
    learn_grammar,
)
from proxy.prompt.template.probes import TOOLS, USER
from proxy.prompt.template.probing import probe
from proxy.prompt.template.sandbox import Template

_TOOL_PROMPT_FORMAT = "smollm2"
"""The fallback format. Our own prompt asks for it when a template knows no tools."""
_EXACT_REASON = "it reads back exactly the calls that the template writes"


@dataclass(frozen=True)
class Detection:
    format: Format
    reason: str
    source: str = ""
    """The text of the grammar, if it was learned."""


def learn(template: Template, control_tokens: Collection[str] = ()) -> Learned:
    """The template's own grammar, whether or not a built-in one fits. Raises `UnlearnableError`."""
    return learn_grammar(examiner_for(_probe_without_format(template), control_tokens))


def detect(template: Template, control_tokens: Collection[str] = ()) -> Detection:
    renderer = _probe_without_format(template)
    fallback, quirks = renderer.format, renderer.quirks
    if quirks.tools == "prompt" and not quirks.native_calls:
        return Detection(
            fallback, "the template knows no tools, so the server's own prompt asks for it"
        )
    tool_prompt = renderer.with_quirks(tools="variable").render((USER,), TOOLS)
    try:
        return _by_calls(examiner_for(renderer, control_tokens), tool_prompt)
    except UnlearnableError as error:
        why_not_learned = f"none can be learned from the template, since {error}"
    if found := _by_markers(template.source + tool_prompt, control_tokens):
        return replace(found, reason=f"{found.reason}; {why_not_learned}")
    return Detection(
        fallback, f"no known format fits, and {why_not_learned}; pass --format NAME or FILE"
    )


def _probe_without_format(template: Template) -> Renderer:
    """Probing needs a format, so it gets the fallback, which does not influence what is learned."""
    fallback = load_format(_TOOL_PROMPT_FORMAT)
    return Renderer(template, fallback, probe(template, fallback))


def _by_calls(examiner: Examiner, tool_prompt: str) -> Detection:
    """Detects by the calls that the template writes, or raises `UnlearnableError`.

    `tool_prompt` is the template's prompt for a request with a tool.
    """
    formats = builtin_formats().values()
    for _, format in _ranked_formats(examiner, filter(examiner.may_fit, formats)):
        if not examiner.first_failure(format, built_in=True):
            return Detection(format, _EXACT_REASON)
    if found := _by_instructions(tool_prompt):
        return found
    try:
        learned = learn_grammar(examiner)
    except UnlearnableError as error:
        for repairs, format in _ranked_formats(examiner, formats):
            how = "with the fewest repairs" if repairs else "best"
            reason = f"it reads back {how} the calls that the template writes"
            return Detection(format, f"{reason}; none can be learned from it, since {error}")
        raise
    reason = (
        "no built-in format reads the template's turns exactly; `formats --learn` prints this one"
    )
    return Detection(learned.format, reason, learned.source)


def _by_instructions(tool_prompt: str) -> Detection | None:
    """A format whose hint and opener are both in the prompt, so the model is told to write it."""
    for format in builtin_formats().values():
        hinted = any(hint in tool_prompt for hint in format.hints)
        openers = (text for text in format.automaton.start.markers if len(text) > 2)
        if hinted and (opener := next((text for text in openers if text in tool_prompt), None)):
            return Detection(format, f"the template tells the model to write {opener!r}")
    return None


def _ranked_formats(examiner: Examiner, formats: Iterable[Format]) -> list[tuple[int, Format]]:
    """The formats that parse the basic probe's calls without drift, each with its number of repairs.

    The best comes first: the one with the fewest repairs, then with the least text left over, and
    then the one whose closers occur in the template's source.
    """
    scores, source = {}, examiner.renderer.template.source
    for format in formats:
        result = examiner.parse_probe(format)
        if result and result.right_calls and RepairKind.FORMAT_DRIFT not in result.repairs:
            absent_closers = sum(tag not in source for tag in format.automaton.closers)
            has_reasoning = any(closer in source for closer in format.reasoning.closers)
            repairs, leftover = len(result.repairs), len(result.text)
            scores[format] = (repairs, leftover, absent_closers, not has_reasoning, format.name)
    return [(scores[format][0], format) for format in sorted(scores, key=scores.__getitem__)]


def _by_markers(text: str, control_tokens: Collection[str]) -> Detection | None:
    """A format whose hint is in `text`, or else the one with the most tags in it or the vocabulary."""
    formats = builtin_formats().values()
    for format in formats:
        if hint := next((hint for hint in format.hints if hint in text), None):
            return Detection(format, f"the template holds {hint!r}")
    for place, known in (("template", text), ("vocabulary", control_tokens)):
        scores = []
        for format in formats:
            tags = format.automaton.openers | format.automaton.closers
            seen = sorted(tag for tag in tags if tag in known)
            if any(is_tag(tag) and tag in known for tag in format.automaton.start.markers):
                scores.append((-len(seen), len(tags), format.name, seen))
        if scores:
            _, _, name, seen = min(scores)
            return Detection(load_format(name), f"the {place} holds its markers {' '.join(seen)}")
    return None
