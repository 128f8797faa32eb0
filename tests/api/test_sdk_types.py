"""Nothing that the official SDKs can send is lost without a word."""

import typing
from fnmatch import fnmatchcase
from functools import cache

import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_count_tokens_params as beta_count_tokens_params
from anthropic.types.beta import message_create_params as beta_message_params
from openai.types import completion_create_params
from openai.types.beta import response_create_params as beta_response_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import input_token_count_params, response_create_params

from proxy.api.chat import ChatBody
from proxy.api.completions import CompletionBody
from proxy.api.http.bodies import validated
from proxy.api.messages.request import MessagesBody
from proxy.api.responses.request import ResponsesBody
from proxy.api.responses.store import ResponseStore
from tests.api.sdk_walk import HONOURED, LISTED, LOST, REFUSED, SKIPPED, Walk
from tests.serving import HELLO

NO_EFFECT = {
    "They say how answers are sent or kept, which the tests of each API cover.": """
        stream stream_options n echo store metadata *.eager_input_streaming""",
    "There is one model, and no account, bill, region or policy.": """
        model user safety_identifier service_tier speed inference_geo user_profile_id workspace_id
        access_programs storage_routing billing_policy<* fallbacks fallback_credit_token betas""",
    "They are hints for speed. Every prefix is cached, and drafts are made anyway.": """
        *cache_control<* *.prompt_cache_breakpoint prompt_cache_key prompt_cache_retention
        prompt_cache_options.mode prompt_cache_options.ttl prompt_cache_options.comparison_response_id
        diagnostics prediction<*""",
    "They belong to something that is itself refused or reported.": """
        background_options image max_tool_calls *.agent
        *.toolset_name *.caller<* input<shell_call>.environment<*""",
    "They are records about a past item, whose text the model is given.": """
        input<*>.id input<*>.status input<*_call>.call_id *.phase *.execution *.max_output_length
        *.annotations<* *<output_text>.logprobs *<text>.citations<* *.signature *.content<fallback>
        input<function_call_output>.namespace input<tool_search_output>.*.defer_loading""",
    "They say what is done with a call after it has been returned.": "*.async",
    "The reasoning is always returned whole, and is not checked when it comes back.": """
        reasoning.summary reasoning.generate_summary thinking<*>.display thinking<*>.block_binding""",
    "They ask for what happens anyway.": """
        *format<text> thinking<disabled> thinking<between_tools> resumption<disabled>
        tool_choice<tool>.disable_parallel_tool_use""",
    "It is a label, and the schema is shown.": "*.format<json_schema>.name *.json_schema.name",
    "It matters only for a prompt that is too long, whose error names it.": "truncation",
}
"""For each reason, the paths that cannot change the answer, as shell patterns."""
PATTERNS = [pattern for patterns in NO_EFFECT.values() for pattern in patterns.split()]
TOOLS = [{"name": "alpha", "defer_loading": True}, {"name": "beta"}]
"""They have the names of the walk's sample strings, so that those can refer to a tool."""
SEARCHED = {"type": "tool_search_output", "tools": []}


def chat(body):
    request, toolset = validated(body, ChatBody).translated()
    return request, toolset.origins


def completions(body):
    return validated(body, CompletionBody).translated()


def responses(body):
    body = validated(body, ResponsesBody)
    request, toolset = body.translated(*body.items(ResponseStore()))
    return request, toolset.origins


def messages(body):
    return (validated(body, MessagesBody).translated(thinks_by_default=False),)


BODIES = {
    chat: {"messages": HELLO, "tools": TOOLS},
    completions: {"prompt": "Hello"},
    responses: {"input": [*HELLO, SEARCHED], "tools": TOOLS},
    messages: {"messages": HELLO, "tools": TOOLS},
}
REQUEST_TYPES = {
    "chat": (chat_params.CompletionCreateParamsStreaming, chat),
    "completions": (completion_create_params.CompletionCreateParamsStreaming, completions),
    "responses": (response_create_params.ResponseCreateParamsStreaming, responses),
    "beta responses": (beta_response_params.ResponseCreateParamsStreaming, responses),
    "input tokens": (input_token_count_params.InputTokenCountParams, responses),
    "messages": (message_create_params.MessageCreateParamsStreaming, messages),
    "beta messages": (beta_message_params.MessageCreateParamsStreaming, messages),
    "count tokens": (message_count_tokens_params.MessageCountTokensParams, messages),
    "beta count tokens": (beta_count_tokens_params.MessageCountTokensParams, messages),
}


@cache
def verdicts(name):
    root, translate = REQUEST_TYPES[name]
    return Walk(root, BODIES[translate], translate, PATTERNS).verdicts


@pytest.mark.parametrize("name", REQUEST_TYPES)
def test_all_is_honoured_refused_by_name_reported_or_listed(name):
    accounted_for = (HONOURED, REFUSED, SKIPPED, LISTED)
    assert {path: v for path, v in verdicts(name).items() if v not in accounted_for} == {}


def test_nothing_is_listed_that_the_sdks_lack_or_that_has_an_effect():
    listed = [path for name in REQUEST_TYPES for path, v in verdicts(name).items() if v == LISTED]
    assert [p for p in PATTERNS if not any(fnmatchcase(path, p) for path in listed)] == []


def test_the_walk_finds_a_field_and_a_block_that_are_lost():
    class Block(typing.TypedDict, total=False):
        type: typing.Required[typing.Literal["text"]]
        text: typing.Required[str]
        colour: str

    class Marker(typing.TypedDict):
        type: typing.Required[typing.Literal["fallback"]]

    class Message(typing.TypedDict):
        role: typing.Required[typing.Literal["user"]]
        content: typing.Required[list[Block | Marker]]

    class Params(typing.TypedDict, total=False):
        messages: list[Message]
        novelty: int
        mirostat: int
        server_timeout_minutes: int

    assert Walk(Params, BODIES[messages], messages, []).verdicts == {
        "messages<user>": HONOURED,
        "messages<user>.content<text>": HONOURED,
        "messages<user>.content<text>.text": HONOURED,
        "messages<user>.content<text>.colour": LOST,
        "messages<user>.content<fallback>": LOST,
        "novelty": LOST,
        "mirostat": REFUSED,
        "server_timeout_minutes": SKIPPED,
    }
