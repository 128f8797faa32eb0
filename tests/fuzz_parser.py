"""Coverage-guided fuzzing of the parser, with atheris: `make fuzz`."""

import json
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["proxy.parsing"]):
    import proxy  # noqa: F401

from proxy.cases.case import Case
from tests.common import cases

SEEDS = [*cases("damaged"), *cases("extra"), *cases("clean")[::8]][:512]


def check(data):
    """Two bytes choose the seed case, the third the finish and the chunk size, the rest is text."""
    if len(data) < 3:
        return
    seed, text = SEEDS[(data[0] | data[1] << 8) % len(SEEDS)], data[3:].decode(errors="ignore")
    case = Case(
        None, seed.format, seed.tools, text, seed.prompt_end, "length" if data[2] & 8 else "stop"
    )
    whole = case.parse()
    assert case.parse(data[2] % 8 + 1) == whole
    assert all(
        isinstance(call["arguments"], dict) for call in json.loads(whole.as_json())["tool_calls"]
    )


with tempfile.TemporaryDirectory() as corpus:
    for index, seed in enumerate(SEEDS):
        Path(corpus, str(index)).write_bytes(
            index.to_bytes(2, "little") + b"\0" + seed.output.encode()
        )
    atheris.Setup([*sys.argv, corpus], check)
    atheris.Fuzz()
