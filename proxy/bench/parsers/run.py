"""Chooses the cases, judges each parser on them whole and streamed, and reports the verdicts."""

import difflib
import json
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track

from proxy.bench.parsers.adapters import OWN, Adapter, Outcome, as_tokens
from proxy.bench.report import Bars, Cell, Report, Table
from proxy.cases.case import Case
from proxy.cases.files import read_cases
from proxy.core.errors import InputError
from proxy.formats import builtin_formats, load_format

_BENCH = Path(__file__).parents[1]
# A wheel has the cases in this package, and a checkout has them at its top.
_CASES = next(path for root in (_BENCH, _BENCH.parents[1]) if (path := root / "cases").is_dir())
BUNDLED = [_CASES / f"{name}.jsonl" for name in ("clean", "damaged", "reported", "extra")]

FAULTS = {
    "lost": "lost calls",
    "invented": "invented calls",
    "altered": "altered values",
    "leaked": "leaked markers",
    "text": "other wrong text",
    "error": "errors",
}
"""Each fault's key in the JSON file, with its heading in the table of totals."""

_RANDOM_CUTS = 8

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


def select(
    files: list[Path], templates: Path | None, formats: list[str], kinds: list[str]
) -> list[tuple[str, Case]]:
    """Each case with the name of its file. `formats` are names or grammar files.

    A grammar file replaces the built-in format of the same name. If it has a new name and is the
    only format given, it is used for every case.
    """
    wanted = {format.name: format for format in map(load_format, formats)}
    new = [format for name, format in wanted.items() if name not in builtin_formats()]
    for_all = new[0] if len(new) == len(wanted) == 1 else None
    cases = [
        (path.stem, replace(case, format=wanted.get(case.format.name, case.format)))
        for path in files
        for case in read_cases(path, templates, for_all, judged=True)
    ]
    known = sorted({case.kind for _, case in cases})
    for kind in set(kinds) - set(known):
        raise InputError(f"no case is of the kind {kind!r}; there are {', '.join(known)}")
    chosen = [
        (file, case)
        for file, case in cases
        if (not wanted or case.format.name in wanted) and (not kinds or case.kind in kinds)
    ]
    if not chosen:
        raise InputError("no case has that format and kind")
    return chosen


def _canonical(arguments: str) -> str:
    """The arguments with sorted keys. They are compared as text, since in Python 1 == 1.0 == True."""
    try:
        return json.dumps(json.loads(arguments), sort_keys=True, ensure_ascii=False)
    except (ValueError, RecursionError):
        return arguments


def _comparable(outcome: Outcome) -> dict[str, Any]:
    """The outcome without what does not count: its time, outer whitespace and the order of keys."""
    calls = [(name, _canonical(arguments)) for name, arguments in outcome.calls]
    texts = {"content": outcome.content.strip(), "reasoning": outcome.reasoning.strip()}
    return texts | {"tool_calls": calls, "error": outcome.error}


def _expected(case: Case) -> dict[str, Any]:
    """What the case expects, in the shape of `_comparable`, with only the texts that it gives."""
    expect = case.expect or {}
    texts = {key: (expect[key] or "").strip() for key in ("content", "reasoning") if key in expect}
    calls = [(c["name"], _canonical(json.dumps(c["arguments"]))) for c in expect["tool_calls"]]
    return texts | {"tool_calls": calls, "error": ""}


def faults(case: Case, outcome: Outcome) -> Counter[str]:
    """How often each of `FAULTS` occurs. It is empty if the outcome is right."""
    wanted, got = _expected(case), _comparable(outcome)
    missing = Counter(wanted["tool_calls"]) - Counter(got["tool_calls"])
    extra = Counter(got["tool_calls"]) - Counter(wanted["tool_calls"])
    # A call that came with another name or other arguments is one altered call.
    altered = min(missing.total(), extra.total())
    reordered = not missing and not extra and wanted["tool_calls"] != got["tool_calls"]
    found = Counter(
        lost=missing.total() - altered,
        invented=extra.total() - altered,
        altered=altered + reordered,
        error=int(bool(outcome.error)),
    )
    for key in ("content", "reasoning"):
        if key in wanted and got[key] != wanted[key]:
            leaks = any(got[key].count(tag) > wanted[key].count(tag) for tag in case.format.tags)
            found["leaked" if leaks else "text"] = 1
    return +found  # without the counts that are zero


def _diff(case: Case, outcome: Outcome, against: dict[str, Any], label: str) -> str:
    """The model's output, and then a diff from `against`, named `label`, to the outcome."""

    def lines(result: dict[str, Any]) -> list[str]:
        texts = [f"{key}: {result[key]!r}" for key in against if key != "tool_calls"]
        return texts + [f"call: {name} {arguments}" for name, arguments in result["tool_calls"]]

    changed = difflib.unified_diff(
        lines(against), lines(_comparable(outcome)), label, "got", lineterm=""
    )
    return "\n".join([f"output: {case.output!r}", *(c for c in changed if not c.startswith("@@"))])


@dataclass
class Verdict:
    """One parser on one case. The JSON file holds these very fields."""

    parser: str
    id: str
    file: str
    format: str
    kind: str
    supported: bool
    faults: dict[str, int]
    """The faults of the whole parse."""
    stream_differs: bool = False
    """Whether some chunking gave another result than the whole parse."""

    @property
    def right(self) -> bool:
        return self.supported and not self.faults and not self.stream_differs


def run(
    adapters: list[Adapter], cases: list[tuple[str, Case]]
) -> tuple[list[Verdict], dict[str, str]]:
    """The verdicts, and a diff for each failure. Each case comes with its file's name.

    A diff is named by its parser, family, file and case, since a case's id need not tell its family.
    """
    verdicts, failures = [], {}
    console = Console(stderr=True)
    for adapter in adapters:
        for file, case in track(cases, adapter.name, console=console, transient=True):
            verdict, difference = _judge(adapter, file, case)
            verdicts.append(verdict)
            if difference:
                failures[f"{adapter.name}: {verdict.format}: {file}: {case.id}"] = difference
    return verdicts, failures


def _judge(adapter: Adapter, file: str, case: Case) -> tuple[Verdict, str]:
    """The verdict, and a diff of the first thing that was wrong, if anything was."""
    whole = adapter.parse(case, None)
    verdict = Verdict(
        adapter.name, str(case.id), file, case.format.name, case.kind, bool(whole), {}
    )
    if whole is None:
        return verdict, ""
    verdict.faults = dict(faults(case, whole))
    difference = _diff(case, whole, _expected(case), "expected") if verdict.faults else ""
    for chunks in _chunkings(case, split_markers=adapter.name == OWN):
        streamed = adapter.parse(case, chunks)
        if streamed and _comparable(streamed) != _comparable(whole):
            verdict.stream_differs = True
            return verdict, difference or _diff(case, streamed, _comparable(whole), "whole")
    return verdict, difference


def _chunkings(case: Case, *, split_markers: bool) -> Iterator[list[str]]:
    """The ways in which the output is streamed.

    Only our parser gets a marker in pieces. The others may assume that a special token is whole.
    """
    yield as_tokens(case, 4)
    smallest = as_tokens(case, 1)
    yield smallest
    seeded = random.Random(case.output.encode(errors="replace"))  # the same cuts in every run
    cuts = sorted({0, *seeded.choices(range(len(smallest) + 1), k=_RANDOM_CUTS), len(smallest)})
    yield ["".join(smallest[start:end]) for start, end in pairwise(cuts)]
    if split_markers:
        yield list(case.output)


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


def _family_cell(group: list[Verdict]) -> Cell:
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
