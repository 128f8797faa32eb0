"""From a template to a grammar file that has passed the acceptance probes."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace

from proxy.core.errors import FormatError
from proxy.formats import Format, format_from_text
from proxy.prompt.template.learning.acceptance import Examiner, round_trips
from proxy.prompt.template.learning.calls import CallLearner
from proxy.prompt.template.learning.grammar import grammar_file
from proxy.prompt.template.learning.layout import CALLING, learn_layout
from proxy.prompt.template.learning.turns import Renderer, UnlearnableError
from proxy.prompt.template.learning.variants import merged, variants
from proxy.prompt.template.probing import CALLS
from proxy.prompt.template.quirks import Quirks
from proxy.prompt.template.sandbox import Template

_NAME = "learned"


@dataclass(frozen=True)
class Learned:
    format: Format
    source: str
    """The grammar file."""


class Learner:
    """Owns the renderer and the layout of one template. Its `examiner` can test any format on them.

    All three are fixed at construction. The renderer's deadline starts then, and counts the CPU
    time of that thread, so a learner is used at once and by that thread alone.
    """

    def __init__(
        self, template: Template, quirks: Quirks, format: Format, control_tokens: Collection[str]
    ) -> None:
        """`format` is the one that `quirks` were probed with. It does not influence what is learned."""
        if not quirks.native_calls:
            raise UnlearnableError("it writes no calls")
        self._renderer = _with_json_arguments(Renderer.of(template, quirks, format))
        self._layout = learn_layout(self._renderer, control_tokens)
        self.examiner = Examiner(self._renderer, self._layout)

    def learn(self) -> Learned:
        """Learns the default spelling, and then adds each variant with which all probes still pass."""
        calls = CallLearner(self._renderer, self._layout)
        spellings, examiners = [calls.rules()], [self.examiner]
        layout = replace(self._layout, stops=(*self._layout.stops, *calls.stops))
        learned = _accepted(grammar_file(spellings[0], layout), examiners)
        for renderer in variants(self._renderer, self._layout):
            with suppress(UnlearnableError):  # a variant that fails is simply left out
                rules = CallLearner(renderer, self._layout).rules()
                examiner = Examiner(renderer, self._layout)
                source = grammar_file(merged([*spellings, rules]), layout)
                learned = _accepted(source, [*examiners, examiner])
                spellings.append(rules)
                examiners.append(examiner)
        return learned


def _accepted(source: str, examiners: list[Examiner]) -> Learned:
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


def _with_json_arguments(renderer: Renderer) -> Renderer:
    """If a template prints the arguments as a Python dict, it expects to be given JSON text."""
    turn = renderer.turn(CALLING)
    if turn and str(CALLS[0].arguments) in turn.output:
        return replace(renderer, quirks=replace(renderer.quirks, arguments_as_text=True))
    return renderer
