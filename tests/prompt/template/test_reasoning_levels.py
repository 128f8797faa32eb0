"""A request's level of reasoning becomes the nearest that the model knows."""

import pytest

from proxy.core.request import Message, Request
from proxy.prompt.template.quirks import LEVELS
from tests.common import needs_templates
from tests.prompt.conversations import HEAD, own_builder, real_builder, source

HELLO = (Message("user", "Hello"),)


def prompt(builder, **fields):
    return builder.build(Request(HELLO, **fields)).text


@pytest.mark.parametrize("name", ["reasoning_effort", "thinking_effort", "reasoning_strength"])
@pytest.mark.parametrize(
    ("head", "shown"),
    [
        ("{{ V | default('medium') }}", "low low medium high high high"),
        ("{{ V | upper }}{# or 'xhigh' #}", "LOW LOW MEDIUM HIGH XHIGH XHIGH"),
        ("{{ {'low': 1, 'high': 2, 'max': 3}[V | default('max')] + 0 }}", "1 1 2 2 3 3"),
        ("{{ 2 if V == 'max' else 1 if V == 'high' else 0 }}", "0 0 0 1 2 2"),
        ("{{ 'high' if V == 'high' else 'max' }}", "high high high high max max"),
    ],
    ids=["prints any", "mentions more", "fails on others", "falls back low", "falls back high"],
)
def test_the_order_is_kept_and_no_level_is_made_up(name, head, shown):
    builder = own_builder(source(head.replace("V", name) + " " + HEAD))
    got = [prompt(builder, thinking=True, effort=level).split()[0] for level in LEVELS]
    assert got == shown.split()


@needs_templates
@pytest.mark.parametrize(
    ("name", "variable", "levels"),
    [
        ("openai-gpt-oss-120b", "reasoning_effort", "low low medium high high high"),
        ("deepseek-ai-DeepSeek-V4-Flash-0731", "reasoning_effort", "low low low high max max"),
        ("Kimi-K3", "thinking_effort", "low low high high max max"),
        ("muse-glimmer", "reasoning_strength", "low low medium high high high"),
        ("muse-spark", "reasoning_effort", "minimal low medium high high high"),
        ("tencent-Hy3", "reasoning_effort", "low low high high high high"),
    ],
)
def test_real_templates_get_their_own_levels(name, variable, levels):
    builder = real_builder(f"{name}.jinja")
    for asked, meant in zip(LEVELS, levels.split(), strict=True):
        by_hand = prompt(builder, thinking=True, template_kwargs={variable: meant})
        assert prompt(builder, thinking=True, effort=asked) == by_hand


@needs_templates
def test_thinking_alone_leaves_the_level_to_the_template_unless_that_is_off():
    gpt_oss = real_builder("openai-gpt-oss-120b.jinja")
    assert "Reasoning: medium" in prompt(gpt_oss, thinking=True)
    assert "Reasoning: low" in prompt(gpt_oss, thinking=False)
    assert "reasoning_effort:high" in prompt(real_builder("tencent-Hy3.jinja"), thinking=True)
