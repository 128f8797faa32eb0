"""The report of `bench replay`: each request, the totals of each phase, and their plots."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from proxy.bench.replay.footprint import Footprint
from proxy.bench.replay.recording import Recorded
from proxy.bench.replay.run import TOOL_SECONDS, Outcome, Pace
from proxy.bench.report.output import Report, Table
from proxy.bench.report.plots import Columns, Plot
from proxy.drivers.llama.fit.shape import format_bytes

_COLUMNS = ["First token", "Prompt", "Waited for", "Read ahead", "Pause"]
_OTHER_COLUMNS = ["Other: first token", "Other: prompt", "Other: waited for"]
_NO_FIGURE = "–"


@dataclass(frozen=True)
class Row:
    """One request, or the sum of several. The fields are part of the JSON file's format."""

    phase: str
    ours: Outcome
    other: Outcome | None


def report(
    run: list[Recorded],
    ours: list[Outcome],
    theirs: list[Outcome] | None,
    pace: Pace,
    setup: str,
    footprints: Sequence[Footprint | None] = (None, None),
) -> Report:
    """`footprints` are those of our server and of the other."""
    rows = [
        Row(recorded.phase, ours[index], theirs[index] if theirs else None)
        for index, recorded in enumerate(run)
    ]
    total = _summed("whole run", rows)
    phases = [
        _summed(phase, [row for row in rows if row.phase == phase])
        for phase in dict.fromkeys(row.phase for row in rows if row.phase)
    ]
    columns = _COLUMNS + (_OTHER_COLUMNS if theirs else [])
    each = Table("Each request", ["No.", "Phase", *columns])
    reasons = Table("Why the cache missed", ["No.", "Waited for", "Why"])
    for number, row in enumerate(rows, 1):
        each.add(str(number), *_cells(row))
        reasons.add(str(number), _count(row.ours.waited_tokens), _reason(row))
    totals = Table("Totals", ["Phase", *columns])
    for row in (*phases, total):
        totals.add(*_cells(row))
    servers = {"toolcall-proxy": ours} | ({"the other server": theirs} if theirs else {})
    plots: list[Plot] = [
        Columns(title, {name: [getattr(o, field) for o in each] for name, each in servers.items()})
        for title, field in (
            ("Seconds to the first token, by request", "first_token_seconds"),
            ("Prompt tokens waited for, by request", "waited_tokens"),
        )
    ]
    summary = Table("The whole run", ["Server", "Seconds waited", "Written", "Peak RAM"])
    for name, outcome, footprint in zip(
        servers, (total.ours, total.other), footprints, strict=False
    ):
        sizes = (footprint.written_bytes, footprint.peak_ram_bytes) if footprint else ()
        waited = _seconds(outcome.first_token_seconds if outcome else None)
        summary.add(name, waited, *(map(format_bytes, sizes) if sizes else [_NO_FIGURE] * 2))
    results = {
        "requests": rows,
        "phases": phases,
        "total": total,
        "footprints": dict(zip(("ours", "other"), footprints, strict=True)),
    }
    notes = [setup, *_notes(rows, total, pace)]
    return Report("replay", results, [summary, totals, each, reasons], plots, notes)


def _summed(phase: str, rows: list[Row]) -> Row:
    others = [row.other for row in rows if row.other]
    return Row(phase, _sum([row.ours for row in rows]), _sum(others) if others else None)


def _sum(outcomes: Sequence[Outcome]) -> Outcome:
    """There is no total if a request failed, since a part would pass for the whole."""
    total = Outcome(
        read_ahead_tokens=sum(outcome.read_ahead_tokens for outcome in outcomes),
        think_seconds=sum(outcome.think_seconds for outcome in outcomes),
    )
    if failed := sum(outcome.error is not None for outcome in outcomes):
        total.error = f"{failed} of {len(outcomes)} requests failed"
    else:
        total.prompt_tokens = sum(outcome.prompt_tokens or 0 for outcome in outcomes)
        total.waited_tokens = sum(outcome.waited_tokens or 0 for outcome in outcomes)
        total.first_token_seconds = sum(outcome.first_token_seconds or 0 for outcome in outcomes)
    return total


def _cells(row: Row) -> list[str | tuple[str, float | None]]:
    ours = row.ours
    idle = [_count(ours.read_ahead_tokens or None), _seconds(ours.think_seconds or None)]
    return [row.phase, *_figures(ours), *idle, *(_figures(row.other) if row.other else ())]


def _figures(outcome: Outcome) -> list[str | tuple[str, float | None]]:
    prompt, waited = outcome.prompt_tokens, outcome.waited_tokens
    if not prompt or waited is None:
        return ["failed", _NO_FIGURE, _NO_FIGURE]
    caveat = ", not restarted" * ("not restarted" in outcome.remarks)
    shown = f"{waited:,} ({waited / prompt:.0%}{caveat})"
    return [_seconds(outcome.first_token_seconds), _count(prompt), (shown, 1 - waited / prompt)]


def _count(tokens: int | None) -> str:
    return _NO_FIGURE if tokens is None else f"{tokens:,}"


def _seconds(seconds: float | None) -> str:
    return _NO_FIGURE if seconds is None else f"{seconds:.2f} s"


def _reason(row: Row) -> str:
    ours, other = row.ours, row.other
    parts = [*ours.remarks, ours.error or ours.why or ""]
    if other and (said := [*other.remarks, *filter(None, [other.error])]):
        parts.append(f"the other server: {', '.join(said)}")
    return "; ".join(parts)


def _notes(rows: list[Row], total: Row, pace: Pace) -> Iterable[str]:
    yield (
        f"Each request generates at most {pace.max_tokens} token{'s' * (pace.max_tokens > 1)}. The "
        "answers in its history are the recording's, so they are prefilled once, where a live "
        "agent would find the model's own in the cache."
    )
    yield (
        '"Waited for" is the prompt less its cached tokens, as each server reports them. Before an '
        f"action of the user, the replay pauses until the server has read ahead, for at most "
        f"{pace.think_seconds:g} s. A tool takes {TOOL_SECONDS:g} s."
    )
    for name, outcome in (("our server", total.ours), ("the other server", total.other)):
        if outcome and outcome.error:
            yield f"On {name}, {outcome.error}, so it has no total."
    if any(row.other and "not restarted" in row.other.remarks for row in rows):
        yield (
            "The other server was not restarted, and kept its cache. To restart it as ours is, "
            "give --against-command."
        )
    if total.other and total.other.first_token_seconds and total.ours.first_token_seconds:
        ratio = total.ours.first_token_seconds / total.other.first_token_seconds
        yield f"Our server took {ratio:.2f} times as long as the other."
