"""A model's format: one that reads back known calls from the model's own template, or a learned one."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from proxy.core.events import RepairKind
from proxy.formats import Format, builtin_formats, load_format
from proxy.formats.rules import is_tag
from proxy.prompt.learning import Examiner, Learned, Learner, UnlearnableError
from proxy.prompt.probing import TOOLS, USER, probe
from proxy.prompt.quirks import Quirks
from proxy.prompt.template import Template
from proxy.prompt.variables import render

TOOL_PROMPT_FORMAT = "smollm2"
_EXACTLY = "it reads back exactly the calls that the template writes"


@dataclass(frozen=True)
class Detection:
    format: Format
    reason: str


def learn(template: Template, control_tokens: Collection[str] = ()) -> Learned:
    """The template's own grammar, whether or not a built-in one fits. Raises `UnlearnableError`."""
    fallback = load_format(TOOL_PROMPT_FORMAT)
    return Learner(template, probe(template, fallback), fallback, control_tokens).learn()


def detect(template: Template, control_tokens: Collection[str] = ()) -> Detection:
    fallback = load_format(TOOL_PROMPT_FORMAT)
    quirks = probe(template, fallback)
    if quirks.tools == "prompt" and not quirks.native_calls:
        return Detection(
            fallback, "the template knows no tools, so the server's own prompt asks for it"
        )
    shown = render(template, (USER,), TOOLS, fallback, replace(quirks, tools="variable"))
    try:
        return _by_calls(template, quirks, shown, control_tokens)
    except UnlearnableError as error:
        unlearned = f"none can be learned from the template, since {error}"
    if found := _by_markers(template.source + shown, control_tokens):
        return replace(found, reason=f"{found.reason}; {unlearned}")
    return Detection(fallback, f"no known format fits, and {unlearned}; pass --format NAME or FILE")


def _by_calls(
    template: Template, quirks: Quirks, shown: str, control_tokens: Collection[str]
) -> Detection:
    """By the calls that the template writes. `shown` is its prompt with a tool in it."""
    learner = Learner(template, quirks, load_format(TOOL_PROMPT_FORMAT), control_tokens)
    examiner, formats = learner.examiner, builtin_formats().values()
    for _, format in _readers(examiner, filter(examiner.may_fit, formats), template.source):
        if not examiner.fault(format, built_in=True):
            return Detection(format, _EXACTLY)
    for format in formats:
        hinted = any(hint in shown for hint in format.hints)
        openers = (text for text in format.automaton.start.markers if len(text) > 2)
        if hinted and (opener := next((text for text in openers if text in shown), None)):
            return Detection(format, f"the template tells the model to write {opener!r}")
    try:
        learned = learner.learn()
    except UnlearnableError as error:
        for repairs, format in _readers(examiner, formats, template.source):
            how = "with the fewest repairs" if repairs else "best"
            reason = f"it reads back {how} the calls that the template writes"
            return Detection(format, f"{reason}; none can be learned from it, since {error}")
        raise
    reason = (
        "no built-in format reads the template's turns exactly; `formats --learn` prints this one"
    )
    return Detection(learned.format, reason)


def _readers(
    examiner: Examiner, formats: Iterable[Format], source: str
) -> list[tuple[int, Format]]:
    """The formats that read the usual probe as their own, best first, with the repairs it takes."""
    scores = {}
    for format in formats:
        reading = examiner.read_usual(format)
        if reading and reading.right_calls and RepairKind.FORMAT_DRIFT not in reading.repairs:
            unseen = sum(tag not in source for tag in format.automaton.closers)
            thinks = any(closer in source for closer in format.reasoning.closers)
            repairs, leftover = len(reading.repairs), len(reading.text)
            scores[format] = (repairs, leftover, unseen, not thinks, format.name)
    return [(scores[format][0], format) for format in sorted(scores, key=scores.__getitem__)]


def _by_markers(text: str, control_tokens: Collection[str]) -> Detection | None:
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
