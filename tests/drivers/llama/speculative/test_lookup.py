"""What prompt lookup guesses, and how long a draft it gets."""

import json
import random
from dataclasses import replace

import pytest

from proxy.drivers.llama.costs import Costs
from proxy.drivers.llama.speculative.lookup import Lookup
from proxy.drivers.llama.speculative.proposer import Pricing
from tests.drivers.llama.fake import WORDS
from tests.drivers.llama.rig import FAKES, on

CODE = 'def area(width, height):\n    """In metres."""\n\n    return width * height\n'
H100 = {1: 1, 2: 1.05, 4: 1.2, 8: 1.7, 16: 2.1, 32: 2.4, 64: 3.1, 128: 4.7}


def found(prompt, generated, *, in_call=False):
    text = bytearray(prompt.encode())
    lookup = Lookup(text)
    text += generated.encode()
    return lookup.find(in_call=in_call)


def test_the_most_frequent_continuation_beats_the_latest():
    calls = "".join(f'{n}"path": "src/{name}"\n' for n, name in enumerate("abacad"))
    assert found(calls, '."path": "src/').following.startswith(b'a"')


def test_the_longest_match_beats_the_most_frequent():
    shared = "x" * 20 + "a line that is longer than any needle is: "
    match = found(f"1{shared}A 2{shared}B 3{shared}B ", f"!1{shared}")
    assert (match.following[:1], match.length) == (b"A", len(shared) + 1)


def test_a_period_is_continued_and_new_text_is_not():
    assert found("", "ab " * 4).following.startswith(b"ab ab ab")
    assert found("one two", " three") is None
    assert found("", "a") is None
    assert found("abc", "abc").length == 3


@pytest.mark.parametrize("numbered", ["{1}", "{}: {}", "{:6}\t{}", "{:05}| {}", "{:6}→{}"])
@pytest.mark.parametrize("escapes", [0, 1, 2])
def test_a_call_quotes_a_file_without_its_line_numbers(numbered, escapes):
    read = "".join(numbered.format(*each) for each in enumerate(CODE.splitlines(True), 98))
    quoted = CODE
    for _ in range(escapes):
        quoted = json.dumps(quoted)[1:-1]
    match = found(f"Read:\n{read}", f"old={quoted[:30]}", in_call=True)
    assert match.following.startswith(quoted[30:].encode())


@on(*FAKES)
@pytest.mark.parametrize(
    ("ratios", "longest"), [(H100, range(33, 200)), ({1: 1, 16: 16}, range(1))]
)
def test_the_cost_of_a_pass_alone_limits_a_copys_draft(new_rig, monkeypatch, ratios, longest):
    source = random.Random(0).choices(range(32, 127), k=600)
    monkeypatch.setattr("tests.drivers.llama.fake.next_token", lambda tokens: tokens[-600])
    rig = new_rig(drafting="measured", batch_size=256, max_outputs=200)
    rig.costs.set_ratios(ratios)
    running = rig.ask(source, 500)
    assert max(feed.outputs - 1 for (feed,) in rig.batches) in longest
    assert running.passes < 500 / 16 or ratios is not H100


@on("fake")
@pytest.mark.parametrize(("in_call", "least"), [(False, 3), (True, 0.97)])
def test_tokens_that_the_tokenizer_would_not_choose(new_rig, monkeypatch, in_call, least):
    """The model writes `a` and `b`, which it would join. A quoted prompt has no tokens to go by."""
    letters = random.Random(0).choices(b"cdefghijklmnop", k=270)
    source = [token for letter in letters for token in (97, 98, letter)]
    monkeypatch.setattr("tests.drivers.llama.fake.next_token", lambda t: t[-len(source)])
    find = Lookup.find
    monkeypatch.setattr(Lookup, "find", lambda self, **_: find(self, in_call=in_call))
    joining = replace(WORDS, tokenize=lambda text, _: [*map(ord, text.replace("ab", chr(256)))])
    rig = new_rig(drafting="measured", words=joining, batch_size=256, max_outputs=200)
    rig.costs.set_ratios(H100)
    rig.ask(source, 700)
    time = sum(rig.costs.ratio(len(f.tokens)) for (f,) in rig.batches if f.position >= len(source))
    assert 700 / time > least


def test_a_draft_that_ends_a_run_of_plain_passes_must_pay_for_that():
    costs = Costs()
    costs.set_ratios(H100)
    costs.settling_ratio = 0.5
    doubtful, sure = [0, 0.4, 0.55], [0, 0.95, 1.85]
    assert Pricing(costs, 1, 1.0).best(doubtful)[0] == 2
    interrupting = Pricing(costs, 1, 1.0, interrupts=True)
    assert (interrupting.best(doubtful)[0], interrupting.best(sure)[0]) == (0, 2)
