"""The drafts that come from a call's framing, from the guide up to the scheduler."""

from dataclasses import replace

import pytest

from proxy.constraint.guide import _TEXT_WINDOW as TEXT_WINDOW
from proxy.core.request import Sampling
from proxy.core.tools import read_tools
from proxy.drivers import Job
from proxy.formats import load_format
from proxy.formats.writing import write_calls
from tests.common import FORMATS, NOW, tool
from tests.constraint.masks import guide_for, matcher_for
from tests.drivers.llama import fake
from tests.drivers.llama.rig import Rig

WORDS = fake.WORDS
"""One token for each byte, so a text can be cut anywhere."""
TOOLS = read_tools(
    [
        tool("find", ["city", "days"], city="string", days="integer"),
        tool("fly", ["to"], to="string", seat="string", speed={"enum": ["fast"]}),
        NOW,
    ]
)
HERMES = '<tool_call>\n{"name": '
FIND = HERMES + '"find", "arguments": {'
FLY = HERMES + '"fly", "arguments": {"to": "Oslo'
QWEN = "<tool_call>\n<function=find>\n<parameter=city>\nOslo"


def guide_after(text, format="hermes", tools=TOOLS, **plan):
    guide = guide_for(load_format(format), WORDS, tools, **plan)
    for token in text.encode():
        guide.accept(token)
    return guide


@pytest.mark.parametrize(
    ("format", "text", "kind", "predicted"),
    [
        ("hermes", "Well. <tool", "opener", '_call>\n{"name": "'),
        ("hermes", "<tool_call>\n{", "grammar", '"name": "'),
        ("hermes", HERMES + '"f', "grammar", ""),
        ("hermes", HERMES + '"fi', "grammar", 'nd", "arguments": {"city": "'),
        ("hermes", HERMES + '"n', "grammar", 'ow", "arguments": {}}\n</tool_call>'),
        ("hermes", HERMES + '"find", "arg', "grammar", 'uments": {"city": "'),
        ("hermes", FIND + '"d', "grammar", 'ays": '),
        ("hermes", FIND + '"city":', "grammar", ' "'),
        ("hermes", FIND + '"city": "Oslo', "value end", '", "days": '),
        ("hermes", FIND + '"city": "Oslo"', "grammar", ', "days": '),
        ("hermes", FIND + '"city": "Oslo", "days":', "grammar", " "),
        ("hermes", FIND + '"days": 3', "value end", ', "city": "'),
        ("hermes", FIND + '"city": "Oslo", "days": 3}', "grammar", "}\n</tool_call>"),
        ("hermes", FLY, "value end", '"}}\n</tool_call>'),
        ("hermes", FLY + '",', "optional key", ' "seat": "'),
        ("hermes", FLY + '", "sp', "grammar", 'eed": "'),
        ("hermes", HERMES + '"unknown", "arguments": {', "grammar", ""),
        ("qwen3-coder", "<tool_call>\n<function=fi", "grammar", "nd>\n<parameter=city>\n"),
        ("qwen3-coder", QWEN, "value end", "\n</parameter>\n<parameter=days>\n"),
        ("qwen3-coder", QWEN + "\n</par", "grammar", "ameter>\n<parameter=days>\n"),
        ("lfm2", "<|tool_call_start|>[fi", "grammar", 'nd(city="'),
        ("lfm2", '<|tool_call_start|>[fly(to="Oslo")', "grammar", "]<|tool_call_end|>"),
        ("gemma4", "<|tool_call>call:find{", "grammar", 'city:<|"|>'),
        ("gemma4", '<|tool_call>call:find{city:<|"|>Oslo', "value end", '<|"|>,days:'),
    ],
)
def test_the_framing_up_to_the_next_value_is_predicted(format, text, kind, predicted):
    assert guide_after(text, format).expected() == (kind, predicted.encode())


@pytest.mark.parametrize(
    ("text", "plan"),
    [
        ("", {}),
        ("It is sunny.", {}),
        ("<think>I could write <tool", {}),
        ("<tool", {"no_calls": True}),
        (FLY + '"}}\n</tool_call>\nDone.', {}),
    ],
)
def test_nothing_is_predicted_where_no_call_is_beginning(text, plan):
    assert guide_after(text, **plan).expected() is None


@pytest.mark.parametrize("format", FORMATS)
def test_a_call_in_the_formats_own_spelling_is_predicted_exactly_up_to_each_value(format):
    call = write_calls(load_format(format), [("find", {"city": "Oslo", "days": 3})]).encode()
    guide = guide_after("", format, TOOLS[:1])
    in_first_key = range(call.index(b"city") + 1, call.index(b"city") + len("city"))
    between_values = range(call.index(b"Oslo") + len("Oslo"), call.index(b"days") + len("days"))
    for at, token in enumerate(call):
        rest = call[at:]
        inside_character = 0x80 <= token < 0xC0
        # The first piece of framing is recognised only while its start is within the window.
        sees_first_key = at in in_first_key and at <= TEXT_WINDOW
        if (sees_first_key or at in between_values) and not inside_character:
            _, predicted = guide.expected()
            assert rest.removeprefix(predicted).startswith((b"Oslo", b"3")), call[:at]
        guide.accept(token)


PROMPT = list(b"WEATHER?")
"""It shares no text with a call, so that few drafts can be copied from the context."""


def generate(guide, drafting, **sampling):
    rig = Rig(drafting=drafting)
    running = rig.submit(Job(PROMPT, Sampling(**{"temperature": 0} | sampling), 200, guide=guide))
    rig.finish()
    assert running.error is None
    return rig, running


@pytest.fixture
def model_writes(monkeypatch):
    """Makes the fake model write a text. After any wrong token in its cache, it writes `#`."""

    def script(text):
        whole = [*PROMPT, *text.encode(), WORDS.eos]

        def next_token(tokens):
            on_script = len(tokens) < len(whole) and whole[: len(tokens)] == tokens
            return whole[len(tokens)] if on_script else ord("#")

        monkeypatch.setattr(fake, "next_token", next_token)
        return whole[len(PROMPT) :]

    return script


@pytest.mark.parametrize("format", ["hermes", "qwen3-coder", "lfm2", "gemma4"])
def test_grammar_drafts_save_passes_and_change_no_token(model_writes, format):
    tokens = model_writes(write_calls(load_format(format), [("find", {"city": "Oslo", "days": 3})]))
    never_predicts = guide_after("", format)
    never_predicts.expected = lambda: None
    _, plain = generate(guide_after("", format), "off")
    _, copied = generate(never_predicts, "full")
    _, drafted = generate(guide_after("", format), "full")
    assert plain.tokens == copied.tokens == drafted.tokens == tokens
    assert drafted.passes < 0.7 * copied.passes


def test_a_seeded_request_drafts_its_framing_and_always_alike(model_writes):
    tokens = model_writes(FIND + '"city": "Oslo", "days": 3}}\n</tool_call>')
    runs = [
        generate(guide_after(""), drafting, seed=1, temperature=0.01)
        for drafting in ("full", "measured")
    ]
    shapes = [[len(feed.tokens) for batch in rig.batches for feed in batch] for rig, _ in runs]
    assert (runs[0][1].tokens, shapes[0]) == (tokens, shapes[1])
    assert runs[0][1].passes < 0.6 * len(tokens)


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"name":"find","arguments":{"days":3,"city":"Oslo"}}</tool_call>',
        FIND + '"city": "a \\"b\\", c", "days": "many", "other": 1}}\n</tool_call>',
        "The <tool> tag is no call.",
    ],
)
def test_a_wrong_prediction_changes_no_token(model_writes, text):
    tokens = model_writes(text)
    rig, drafted = generate(guide_after(""), "full")
    assert drafted.tokens == tokens
    assert rig.evaluated > len(PROMPT) + len(tokens)  # some drafts were rejected


def test_drafts_change_no_token_or_repair_of_a_model_that_is_masked():
    def pieces(drafting):
        guide = guide_after("", matcher=matcher_for(WORDS, load_format("hermes"), TOOLS[2]))
        return [replace(piece, passes=0) for piece in generate(guide, drafting)[1].pieces]

    plain = pieces("off")
    assert any(piece.sampled != piece.token for piece in plain)
    assert pieces("full") == plain
