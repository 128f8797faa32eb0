import random

import pytest

from tests.common import cases, exact

FILES = ("clean", "damaged", "reported", "extra")
GROUPS = sorted({(file, case.kind) for file in FILES for case in cases(file)})


def random_split(text, rng):
    cuts = sorted(rng.sample(range(len(text) + 1), min(len(text), 12)))
    return [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]


@pytest.mark.parametrize(("file", "kind"), GROUPS)
def test_each_case_reads_right_under_any_split(file, kind):
    rng = random.Random(kind)
    for case in (case for case in cases(file) if case.kind == kind):
        whole = case.parse()
        calls = [{"name": call.name, "arguments": call.arguments} for call in whole.calls]
        assert exact(calls) == exact(case.expect["tool_calls"]), case.id
        for field in {"content", "reasoning"} & case.expect.keys():
            assert getattr(whole, field).strip() == case.expect[field].strip(), case.id
        assert case.parse(1) == whole, case.id
        assert case.parse_pieces(random_split(case.output, rng)) == whole, case.id


def test_clean_output_needs_no_repair():
    repaired = {r.kind for case in cases("clean") for r in case.parse().repairs}
    assert repaired <= {"call-in-reasoning"}  # one family calls from inside its open block


@pytest.mark.parametrize(
    "kind",
    [
        "argument-envelope",
        "call-in-reasoning",
        "decorated-name",
        "fenced-json-call",
        "format-drift",
        "harmony-header",
        "malformed-json",
        "missing-close-tag",
        "missing-inner-tag",
        "missing-open-tag",
        "stray-tag",
        "wrong-case-name",
        "wrong-type",
    ],
)
def test_each_repair_is_reported_by_its_kind(kind):
    for case in (case for case in cases("damaged") if case.kind == kind):
        assert kind in [repair.kind for repair in case.parse().repairs], case.id
