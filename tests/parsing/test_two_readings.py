"""Damage that could end up in a value, in every format where it can occur."""

import re

import pytest

from proxy.cases.case import Case
from proxy.core.tools import read_tools
from proxy.formats import load_format
from proxy.formats.rules import VALUES, Kind, Rule
from proxy.formats.writing import write_calls
from tests.common import FORMATS, tool

TOOLS = read_tools([tool("save", ["body"], body="string", limit="integer")])


def having(*kinds):
    return [name for name in FORMATS if load_format(name).kinds(Rule("call")) & set(kinds)]


TAGGED, DELIMITED = having(*VALUES), having(Kind.QUOTED_ARGUMENTS)
ESCAPED = sorted(set(FORMATS) - {*TAGGED, *DELIMITED})
THINKING = [name for name in FORMATS if load_format(name).reasoning.closers]


def written(format, **arguments):
    return write_calls(load_format(format), [("save", arguments)])


def parse(format, text, prompt_end="", finish="stop"):
    case = Case("", load_format(format), TOOLS, text, prompt_end, finish)
    assert case.parse(1) == case.parse()
    return case.parse()


def sent(*given, **options):
    return [call.arguments for call in parse(*given, **options).calls]


def kinds(*given):
    return [repair.kind for repair in parse(*given).repairs]


def closer_of(format):
    """The tag that follows a raw value."""
    after = written(format, body="VALUE").partition("VALUE")[2].lstrip()
    return max(filter(after.startswith, load_format(format).tags), key=len, default="")


@pytest.mark.parametrize("format", [name for name in TAGGED if closer_of(name).endswith(">")])
@pytest.mark.parametrize(
    "damage",
    [
        lambda tag: tag[:-1],
        lambda tag: tag[1:],
        lambda tag: tag[:-1] + "s>",
        lambda tag: tag.replace("/", "//"),
        lambda tag: tag.replace("/", ""),
        lambda tag: tag[:-5] + ">",
        lambda tag: "</body>",
        lambda tag: "</value>",
        lambda tag: tag[:-1] + "=body>",
        lambda tag: tag[:-1] + ' name="a rather long name for a key">',
        lambda tag: tag + "</extra>",
        lambda tag: tag + "<limit>3</limit>",
    ],
)
@pytest.mark.parametrize("more", [{}, {"limit": 3}])
def test_a_damaged_closer_never_ends_up_in_a_value(format, damage, more):
    arguments, closer = {"body": "make docs"} | more, closer_of(format)
    head, _, rest = written(format, **arguments).partition("make docs")
    assert sent(format, head + "make docs" + rest.replace(closer, damage(closer), 1)) in (
        [arguments],
        [],
    )


def test_a_value_keeps_a_closing_tag_that_it_has_opened():
    text = written("qwen3-coder", body="<body>\na\n</body>").replace("</parameter>\n", "")
    assert sent("qwen3-coder", text) == [{"body": "<body>\na\n</body>"}]
    assert kinds("qwen3-coder", written("qwen3-coder", body="a\n</body>")) == ["doubtful-value"]


@pytest.mark.parametrize("format", TAGGED)
@pytest.mark.parametrize("spelling", ['="limit"', ' name="limit"', " name='limit'", "=limit", " name=limit"])  # fmt: skip
def test_a_key_may_be_spelled_as_in_another_familys_tag(format, spelling):
    text = written(format, body="a", limit=3)
    other, count = re.subn(r'(=limit| name="limit")(?=>)', spelling, text)
    whole = [{"body": "a", "limit": 3}]
    assert sent(format, other) == whole
    if not count:
        assert sent(format, text.replace("limit", '"limit"')) in (whole, [])


@pytest.mark.parametrize("format", FORMATS)
def test_an_unknown_closing_tag_behind_a_call_is_dropped(format):
    result = parse(format, written(format, body="a") + "\n</function_invocation>")
    assert ([call.arguments for call in result.calls], result.content) == ([{"body": "a"}], "")


@pytest.mark.parametrize("format", ESCAPED)
@pytest.mark.parametrize("more", [{}, {"limit": 3}])
@pytest.mark.parametrize(
    "body",
    ['c = {"a": {"b": "x"}}\nrun(c)\n', 'f("x") + 1', '[{"b": "x"}}] or none', 'g(f("x")]\nh()'],
)
def test_one_forgotten_escape_never_cuts_a_value(format, body, more):
    text = written(format, body=body, **more).replace('x\\"', 'x"')
    assert sent(format, text) == []
    assert sent(format, text[: text.index('x"') + 7], finish="length") == []


@pytest.mark.parametrize("format", ESCAPED)
def test_words_after_a_call_are_not_taken_for_the_rest_of_its_string(format):
    text = written(format, body="a")
    if parse(format, f"{text}\nDone.").calls:  # A call without markers counts only alone.
        assert sent(format, f'{text}\nI used save("a") (it\'s safe)') == [{"body": "a"}]


@pytest.mark.parametrize("format", ESCAPED)
@pytest.mark.parametrize(
    ("raw", "value", "is_doubtful"),
    [
        (r"lot-\d+\.csv", r"lot-\d+\.csv", False),
        (r"D:\Sailing\trips", r"D:\Sailing\trips", False),
        (r"if s:\n\treturn s", "if s:\n\treturn s", False),
        (r"C:\\temp\\new", r"C:\temp\new", False),
        (r"C:\temp\new", "C:\temp\new", True),
        (r"\bclass\b", "\bclass\b", True),
        (r"$\frac{1}{2}$", "$\frac{1}{2}$", True),
        (r"a \times b", "a \times b", True),
        (r"$\rho = 2\theta$", "$\rho = 2\theta$", True),
        (r"x \neq y", "x \neq y", True),
        (r"$\nu$ in \text{Hz}", "$\nu$ in \text{Hz}", True),
        (r"a \\times b", r"a \times b", False),
        (r"e = 1\nu = 2\n\tan = u\n\ttimes = 3", "e = 1\nu = 2\n\tan = u\n\ttimes = 3", False),
        (r"\bclass \w+", None, False),
        (r"if s:\n\tre.sub('\s', s)", None, False),
        (r"README\.md\nsetup.py", None, False),
        (r"\\d+\.", None, False),
    ],
)
def test_a_backslash_is_read_one_way_or_not_at_all(format, raw, value, is_doubtful):
    text = written(format, body="VALUE").replace("VALUE", raw)
    assert sent(format, text) == ([{"body": value}] if value else [])
    assert ("doubtful-value" in kinds(format, text)) == is_doubtful


@pytest.mark.parametrize("format", DELIMITED)
@pytest.mark.parametrize("more", [{}, {"limit": 3}])
@pytest.mark.parametrize(
    ("raw", "value"), [('echo "a"', 'echo "a"'), ('echo"', "echo"), ("echo 'a'", None)]
)
def test_a_lost_delimiter_moves_no_quote(format, raw, value, more):
    quote = load_format(format).quote
    text = written(format, body="VALUE", **more)
    assert sent(format, text.replace(f"VALUE{quote}", raw)) == (
        [{"body": value} | more] * bool(value)
    )
    for damaged in (f"{quote}a{quote[:-1]}", f"{quote[:-1]}a{quote}"):
        assert sent(format, text.replace(f"{quote}VALUE{quote}", damaged)) == []


@pytest.mark.parametrize("format", THINKING)
@pytest.mark.parametrize(
    "mention",
    [
        'on "{}".',
        "split('{}')[1]",
        'on "{}\\n" now',
        "the {} tag",
        "a tag ({})",
        "**{}**",
        "`a{}b`",
        "\n```\n{}\n```",
    ],
)
def test_a_quoted_closer_does_not_end_the_reasoning(format, mention):
    loaded = load_format(format)
    closer = loaded.reasoning_closer
    # Where reasoning is a message, a call with a header of its own is no sketch.
    sketch = "" if closer in loaded.frames else written(format, body="a")
    thought = f"It has {mention.format(closer)}\n{sketch}\nNo."
    answer = "".join(loaded.text.openers[:1])
    result = parse(format, f"{loaded.reasoning.openers[0]}{thought}{closer}{answer}Yes.")
    assert (result.calls, result.content) == ([], "Yes.")


def test_a_pair_of_tags_that_the_reasoning_mentions_does_not_end_it():
    thought = 'It strips r"<think>.*?</think>" and <think>a</think> too.'
    assert parse("hermes", f"<think>{thought}</think>Yes.").reasoning == thought


@pytest.mark.parametrize("thought", ['Say "hi"', "Fine. ", "A ` here", "Code:\n```\na"])
def test_the_only_closer_ends_the_reasoning_wherever_it_stands(thought):
    result = parse("hermes", f"<think>{thought}</think>The </think> tag.")
    assert (result.reasoning.strip(), result.content) == (thought.strip(), "The </think> tag.")


@pytest.mark.parametrize("format", ["hermes", "qwen3-coder", "glm", "mistral", "gemma4"])
@pytest.mark.parametrize(
    ("before", "after", "counts"),
    [
        ("Marks:\n\n    ```\n", "", True),
        ("Wrap it in ```\n", "", True),
        ("A lone ` broke it. ", "", True),
        ("A lone ` broke it. ", " See `a`.", True),
        ("1. Like so:\n    ```\n", "\n    ```\nSee?", False),
        ("Write ``x = ", "`` there.", False),
    ],
)
def test_stray_backticks_hide_no_call(format, before, after, counts):
    text = before + written(format, body="echo `date`") + after
    assert sent(format, text) == [{"body": "echo `date`"}] * counts


def test_arguments_in_a_string_are_no_repair_where_that_is_the_models_spelling():
    text = '<tool_call>\n{"name": "save", "arguments": "{\\"body\\": \\"a\\"}"}\n</tool_call>'
    granite = "<|start_of_role|>assistant<|end_of_role|>"
    assert (sent("hermes", text, granite), kinds("hermes", text, granite)) == ([{"body": "a"}], [])
    assert kinds("hermes", text) == ["argument-envelope"]


@pytest.mark.parametrize("format", ESCAPED)
@pytest.mark.parametrize("body", ["\\1", "\\d", "\\.txt", "\\hline\n", "/help\nthen"])
def test_an_escaped_backslash_at_the_start_is_no_network_path(format, body):
    assert sent(format, written(format, body=body)) == [{"body": body}]
    assert "doubtful-value" not in kinds(format, written(format, body=body))


def test_a_network_path_with_single_backslashes_is_kept_or_doubted():
    call = written("hermes", body="PATH")
    assert sent("hermes", call.replace("PATH", r"\\nas\share")) == [{"body": r"\\nas\share"}]
    assert "doubtful-value" in kinds("hermes", call.replace("PATH", r"\\office\temp"))
