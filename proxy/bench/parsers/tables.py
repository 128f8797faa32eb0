"""The verdicts of `bench parsers` as tables and a plot."""

from collections import Counter

from proxy.bench.parsers.judging import FAULTS
from proxy.bench.parsers.run import Verdict
from proxy.bench.report.output import Report, Table
from proxy.bench.report.plots import Bars

_BUNDLED_NOTE = (
    "The bundled cases are model-written and model-labelled, and toolcall-proxy was developed "
    "against them; the other parsers were not. The clean ones come from chat templates and published "
    "syntax, not from running models. The expectations of the others are our repair policy, "
    "not ground truth: above all in the kinds not-a-call-*, call-in-reasoning, bare-json-call, "
    "fenced-json-call, format-drift, wrong-case-name, decorated-name and wrong-type."
)
_METHOD_NOTE = (
    "A case is right if it is right whole and under every chunking. Faults are counted on the whole "
    "output. A format that a parser lacks is unsupported, which is not wrong. Other "
    "parsers run without their servers and real tokenizers, which may cost them cases."
)


def report(verdicts: list[Verdict], failures: dict[str, str], *, bundled: bool) -> Report:
    """`bundled` says that the cases are our own, which the reader is then told."""
    tables = [_family_table(verdicts), _totals_table(verdicts)]
    notes = [_BUNDLED_NOTE, _METHOD_NOTE] if bundled else [_METHOD_NOTE]
    return Report("parsers", {"cases": verdicts}, tables, [_right_bars(verdicts)], notes, failures)


def _family_table(verdicts: list[Verdict]) -> Table:
    parsers = list(dict.fromkeys(verdict.parser for verdict in verdicts))
    groups = _group_by(verdicts, "format", "parser")
    table = Table("Right cases by family", ["family", *parsers])
    for format in sorted({verdict.format for verdict in verdicts}):
        table.add(format, *(_family_cell(groups[format, parser]) for parser in parsers))
    return table


def _family_cell(group: list[Verdict]) -> str | tuple[str, float]:
    """A cell such as "17/20 (2 lost, 1 differs)", with its heat."""
    if not (score := _score(group)):
        return "unsupported"
    text, share = score
    wrong = ", ".join(f"{count} {fault}" for fault, count in _fault_counts(group).items())
    return f"{text} ({wrong})" if wrong else text, share


def _totals_table(verdicts: list[Verdict]) -> Table:
    columns = ["parser", "cases", "right", "right whole", "unsupported"]
    table = Table("Totals", [*columns, *FAULTS.values(), "streamed differs"])
    for (parser, file), group in _group_by(verdicts, "parser", "file").items():
        right_whole = sum(verdict.supported and not verdict.faults for verdict in group)
        unsupported = sum(not verdict.supported for verdict in group)
        counts = _fault_counts(group)
        numbers = [right_whole, unsupported, *(counts[fault] for fault in (*FAULTS, "differs"))]
        table.add(parser, file, _score(group) or "-", *map(str, numbers))
    return table


def _right_bars(verdicts: list[Verdict]) -> Bars:
    plot = Bars("Right, in percent of the cases in formats that the parser supports")
    for (parser, file), group in _group_by(verdicts, "parser", "file").items():
        if score := _score(group):
            percent = 100 * score[1]
            plot.bars.append((f"{parser}, {file}", percent, percent, percent))
    return plot


def _group_by(verdicts: list[Verdict], *fields: str) -> dict[tuple[str, ...], list[Verdict]]:
    groups: dict[tuple[str, ...], list[Verdict]] = {}
    for verdict in verdicts:
        groups.setdefault(tuple(getattr(verdict, name) for name in fields), []).append(verdict)
    return groups


def _score(group: list[Verdict]) -> tuple[str, float] | None:
    """The right cases among the supported ones, as text and as a share. None if there are none."""
    right, supported = sum(v.right for v in group), sum(v.supported for v in group)
    return (f"{right}/{supported}", right / supported) if supported else None


def _fault_counts(group: list[Verdict]) -> Counter[str]:
    counts = sum((Counter(verdict.faults) for verdict in group), Counter[str]())
    return counts + Counter(differs=sum(verdict.stream_differs for verdict in group))
