"""`bench parsers`: each parser on each case, whole and streamed."""

import random
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from rich.console import Console
from rich.progress import track

from proxy.bench.parsers.adapters import OWN, Adapter, token_markers
from proxy.bench.parsers.cost import cost_report
from proxy.bench.parsers.judging import FAULTS, diff, expected, faults, view
from proxy.bench.report.output import Report, Table
from proxy.bench.report.plots import Bars
from proxy.cases.case import Case
from proxy.core.vocabulary import any_of

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, at the top of a checkout.
CASES = next(path for root in (_PACKAGE, _PACKAGE.parents[1]) if (path := root / "cases").is_dir())
BUNDLED = [CASES / f"{name}.jsonl" for name in ("clean", "damaged", "reported", "extra")]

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


@dataclass
class Verdict:
    parser: str
    id: str
    file: str
    format: str
    kind: str
    supported: bool
    faults: dict[str, int]
    stream_differs: bool = False

    @property
    def right(self) -> bool:
        return self.supported and not self.faults and not self.stream_differs


def tokens(case: Case, size: int) -> list[str]:
    """The output as a tokeniser might cut it: markers whole, and other text in `size` characters."""
    marker = any_of(token_markers(case.format)).pattern
    return re.findall(f"(?s){marker}|(?:(?!{marker}).){{1,{size}}}", case.output)


def _chunkings(case: Case, *, own: bool) -> Iterator[list[str]]:
    yield tokens(case, 4)
    yield (single := tokens(case, 1))
    cuts = random.Random(case.output.encode(errors="replace")).choices(range(len(single) + 1), k=8)
    cuts = sorted({0, *cuts, len(single)})
    yield ["".join(single[start:end]) for start, end in pairwise(cuts)]
    if own:  # the others rightly rely on a control token arriving whole
        yield list(case.output)


def _judge(adapter: Adapter, file: str, case: Case) -> tuple[Verdict, str]:
    whole = adapter.parse(case, None)
    verdict = Verdict(
        adapter.name, str(case.id), file, case.format.name, case.kind, bool(whole), {}
    )
    if whole is None:
        return verdict, ""
    verdict.faults = dict(faults(case, whole))
    shown = diff(case, whole, expected(case), "expected") if verdict.faults else ""
    for chunks in _chunkings(case, own=adapter.name == OWN):
        if (streamed := adapter.parse(case, chunks)) and view(streamed) != view(whole):
            verdict.stream_differs = True
            return verdict, shown or diff(case, streamed, view(whole), "whole")
    return verdict, shown


def run(
    adapters: list[Adapter], cases: list[tuple[str, Case]], *, bundled: bool, cost: bool
) -> tuple[Report, list[Verdict]]:
    """`cases` are each given with the name of their file."""
    verdicts, failures = [], {}
    console = Console(stderr=True)
    for adapter in adapters:
        for file, case in track(cases, adapter.name, console=console, transient=True):
            verdict, shown = _judge(adapter, file, case)
            verdicts.append(verdict)
            if shown:
                failures[f"{adapter.name}: {file}: {case.id}"] = shown
    names = [adapter.name for adapter in adapters]
    bars = Bars("Right, in percent of the cases in formats that the parser supports")
    for (name, file), group in _groups(verdicts, "parser", "file").items():
        if share := _share(group):
            bars.bars.append((f"{name}, {file}", *[100 * share[1]] * 3))  # type: ignore[arg-type]
    report = Report(
        "parsers",
        {"cases": verdicts},
        [_matrix(verdicts, names), _totals(verdicts)],
        [bars],
        [_BUNDLED_NOTE] * bundled + [_METHOD_NOTE],
        failures,
    )
    if cost:
        cost_report(report, adapters, list(dict.fromkeys(case.format for _, case in cases)))
    return report, verdicts


def _groups(verdicts: list[Verdict], *fields: str) -> dict[tuple[str, ...], list[Verdict]]:
    groups: dict[tuple[str, ...], list[Verdict]] = {}
    for verdict in verdicts:
        groups.setdefault(tuple(getattr(verdict, name) for name in fields), []).append(verdict)
    return groups


def _share(group: list[Verdict]) -> tuple[str, float] | None:
    right, supported = sum(v.right for v in group), sum(v.supported for v in group)
    return (f"{right}/{supported}", right / supported) if supported else None


def _counts(group: list[Verdict]) -> Counter[str]:
    counts = sum((Counter(verdict.faults) for verdict in group), Counter[str]())
    return counts + Counter(differs=sum(verdict.stream_differs for verdict in group))


def _matrix(verdicts: list[Verdict], names: list[str]) -> Table:
    table, groups = (
        Table("Right cases by family", ["family", *names]),
        _groups(verdicts, "format", "parser"),
    )
    for format in sorted({verdict.format for verdict in verdicts}):
        cells: list[str | tuple[str, float]] = []
        for group in (groups[format, name] for name in names):
            share = _share(group)
            wrong = ", ".join(f"{count} {fault}" for fault, count in _counts(group).items())
            cells.append(
                (f"{share[0]}{f' ({wrong})' * bool(wrong)}", share[1]) if share else "unsupported"
            )
        table.add(format, *cells)
    return table


def _totals(verdicts: list[Verdict]) -> Table:
    columns = [
        "parser",
        "cases",
        "right",
        "right whole",
        "unsupported",
        *FAULTS.values(),
        "streamed differs",
    ]
    table = Table("Totals", columns)
    for (name, file), group in _groups(verdicts, "parser", "file").items():
        counts = _counts(group)
        whole = sum(verdict.supported and not verdict.faults for verdict in group)
        numbers = [
            whole,
            sum(not v.supported for v in group),
            *(counts[k] for k in (*FAULTS, "differs")),
        ]
        table.add(name, file, _share(group) or "-", *map(str, numbers))
    return table
