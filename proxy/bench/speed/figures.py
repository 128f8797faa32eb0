"""The figures of `bench speed`, each with its target, and their table."""

from dataclasses import dataclass

from proxy.bench.report.output import Report, Table
from proxy.bench.report.plots import Bars

_SHOWN_AS = {
    "Decoding": "Decode",
    "Prompt reading": "Prefill",
    "Four streams": "Four concurrent streams",
    "against --no-draft": "speculative decoding on vs off",
    "drafts at full length": "speculative decoding with full-length drafts",
    "tokens a pass": "tokens per forward pass",
    "tokens beyond the new ones": "old tokens prefilled again",
    "First token after": "Time to first token after",
    "Masking, strict": "The guide and any mask, strict",
    "finished calls there": "finished calls of those requests",
    "model, context and cache cap": "weights, KV cache and --cache-ram",
}
"""Programs find a figure in the JSON file by its name, so a name or a unit never changes there.

To reword a label for people, add its phrase here. Only the table and the plot use these.
"""
_METHOD = (
    "A ratio is the median of rounds in which both sides are measured one after the other. Decode "
    "and the four streams are measured without speculative decoding. The other server is not "
    "restarted: it is timed on a prompt that it has not seen. Its rows for tool calls need a chat "
    "template that supports tools. The rows against llama-server are from servers that ran in turn."
)


@dataclass(frozen=True)
class Figure:
    """One measurement. The JSON file holds these very fields."""

    name: str
    value: float
    unit: str
    least: float | None = None
    """The target is at `least` or at `most` this value, or there is none."""
    most: float | None = None
    spread: tuple[float, float] | None = None
    """For a ratio, the lowest and the highest of its rounds."""

    @property
    def met(self) -> bool | None:
        if self.least is not None:
            return self.value >= self.least
        return None if self.most is None else self.value <= self.most


def report(figures: list[Figure], setup: str) -> Report:
    """`setup` is a note on the model and the servers."""
    table = Table("Speed", ["figure", "value", "range", "target", "met"])
    bars = Bars("Speed as a multiple of the other side's")
    for figure in figures:
        label = _shown(figure.name)
        value = f"{figure.value:.0f}" if abs(figure.value) >= 100 else f"{figure.value:.3g}"
        spread = "{:.2f}-{:.2f}".format(*figure.spread) if figure.spread else ""
        met = "" if figure.met is None else ("yes" if figure.met else "no", float(figure.met))
        table.add(label, f"{value} {_shown(figure.unit)}", spread, _target(figure), met)
        if figure.spread:
            bars.bars.append((label, figure.value, *figure.spread))
    return Report("speed", figures, [table], [bars] if bars.bars else [], [setup, _METHOD])


def _shown(text: str) -> str:
    for saved, shown in _SHOWN_AS.items():
        text = text.replace(saved, shown)
    return text


def _target(figure: Figure) -> str:
    if figure.most is not None:
        return f"≤ {figure.most:g}"
    return "" if figure.least is None else f"≥ {figure.least:g}"
