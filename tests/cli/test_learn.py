"""`formats --learn`, and the use of a learned format by `parse`."""

import json

from tests.common import FIND, NOW
from tests.prompt.template.learning.invented import CALLS, FAMILIES

FAMILY = FAMILIES["A, a list with other keys and ids"]
EXPECTED = [{"name": name, "arguments": arguments} for name, arguments in CALLS]


def test_the_printed_grammar_reads_as_the_learned_format_does(command, tmp_path):
    (tmp_path / "new.jinja").write_text(FAMILY.source, "utf-8")
    case = {"id": 1, "template": "new.jinja", "tools": [FIND, NOW], "output": FAMILY.output}
    (tmp_path / "cases.jsonl").write_text(json.dumps(case | {"expect": {"tool_calls": EXPECTED}}))
    assert command("formats", "--detect", "new.jinja")[1].startswith("learned\n")
    (tmp_path / "kept.lark").write_text(command("formats", "--learn", "new.jinja")[1], "utf-8")
    learned = json.loads(command("parse", "--cases", "cases.jsonl", "--constrain")[1])
    kept = json.loads(command("parse", "--cases", "cases.jsonl", "--format", "kept.lark")[1])
    assert (learned["format"], learned["tool_calls"], learned["repairs"]) == (
        "learned",
        EXPECTED,
        [],
    )
    assert kept == learned | {"format": "kept"}


def test_a_model_that_cannot_be_learned_is_named_with_the_reason(command, tiny):
    status, printed = command("formats", "--learn", tiny)
    assert (status, printed) == (
        1,
        f"error: no format can be learned from {tiny}, since it writes no calls",
    )
    assert command("formats", "--learn", tiny, "--detect", tiny)[0] == 1
