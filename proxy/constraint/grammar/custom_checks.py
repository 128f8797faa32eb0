"""Whether a custom tool's grammar can be checked at a bounded cost, and whether an input fits it.

The grammar comes from a client, so its size and the CPU time that it takes are limited. Matching here
is byte by byte and needs no model's vocabulary, so it is the same in front of an upstream.
"""

import re
import time
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from proxy.constraint.grammar.free_form import input_rule
from proxy.constraint.grammar.lark import LIMITS, LarkBuilder, TooLargeError, cause_of
from proxy.core.errors import RequestError
from proxy.core.schema import Violation
from proxy.core.tools import Tool
from proxy.core.vocabulary import any_of

_MAX_SIZE = 400_000
"""In characters of the translated grammar. A list of 8,000 words comes close."""
_MAX_CHAIN = 800
"""llguidance follows rules by recursion, and at about 2,000 levels overflows the stack."""
_RULE = re.compile(r"\br\d+")
_LIMITS = LLParserLimits(
    max_items_in_row=20_000,
    step_max_items=200_000,
    initial_lexer_fuel=LIMITS.initial_lexer_fuel,
    step_lexer_fuel=LIMITS.step_lexer_fuel,
    max_grammar_size=LIMITS.max_grammar_size,
    verbose_errors=False,
)
"""Fewer parser items than in decoding, so that a very ambiguous grammar fails here first."""
_TRIAL_BYTES = 16
_TRIAL_SECONDS = 0.25
"""A new grammar must generate that many bytes in this much CPU time."""
_MAX_SECONDS = 1.0
"""The CPU time for all of a request's grammars, or for one input. Each grammar or byte adds a little."""
_SECONDS_A_GRAMMAR = 0.01
_SECONDS_A_BYTE = 50e-6
_BYTES_AT_ONCE = 8
"""How many bytes of an input are matched between two looks at the clock."""
_PAST_A_LIMIT = re.compile("too many|too complex|max is", re.IGNORECASE)
_TOO_COSTLY = "it is too ambiguous, or too repetitive, to be matched quickly"


def check_grammars(tools: Iterable[Tool]) -> None:
    """Refuse a grammar that cannot be enforced, and grammars that take too long together."""
    deadline = time.thread_time() + _MAX_SECONDS
    for grammar, name in {tool.grammar: tool.name for tool in tools if tool.grammar}.items():
        if time.thread_time() > deadline:
            raise RequestError("the tools' grammars together take too long to compile", "tools")
        deadline += _SECONDS_A_GRAMMAR
        try:
            _matcher(grammar)
        except ValueError as error:
            cause = " ".join(str(error).split())[:200]
            message = f"tool {name!r}: its grammar cannot be enforced: {cause}"
            raise RequestError(message, "tools") from None


def violations(tool: Tool, arguments: dict[str, Any]) -> list[Violation]:
    """The rules of the tool's schema, or of its grammar, that these arguments break."""
    if (found := tool.schema.violations(arguments)) or not tool.grammar:
        return found
    fault = _fault(_matcher(tool.grammar).deep_copy(), arguments["input"].encode(errors="replace"))
    return [Violation(("input",), "format", fault)] if fault else []


def _fault(matcher: LLMatcher, text: bytes) -> str | None:
    """Why the input does not fit, or None if it does. One that takes too long to check is invalid."""
    began, fits = time.thread_time(), 0
    while part := list(text[fits : fits + _BYTES_AT_ONCE]):
        taken = matcher.try_consume_tokens(part)
        fits += taken
        late = time.thread_time() - began > _MAX_SECONDS + fits * _SECONDS_A_BYTE
        if late or matcher.is_error():
            return "checking it against the tool's grammar takes too long"
        if taken < len(part):
            break
    if fits == len(text) and matcher.is_accepting():
        return None
    before = text[max(fits - 40, 0) : fits].decode(errors="ignore")
    return "it leaves the tool's grammar " + (f"after {before!r}" if before else "at its start")


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


@lru_cache(maxsize=64)
def _matcher(grammar: tuple[str, str]) -> LLMatcher:
    """A shared matcher, to be copied before use. Raises `ValueError` if the grammar is refused."""
    lark = LarkBuilder(any_of(()), _byte_tokenizer(), max_size=_MAX_SIZE)
    try:
        text = lark.text(input_rule(lark, grammar))
    except TooLargeError:
        raise ValueError("it has too many rules, character classes or counted repeats") from None
    if _longest_chain(text) > _MAX_CHAIN:
        raise ValueError("its rules refer to each other in too long a chain")
    matcher = LLMatcher(
        _byte_tokenizer(), LLMatcher.grammar_from_lark(text), log_level=0, limits=_LIMITS
    )
    if error := matcher.get_error():
        raise ValueError(cause_of(error))
    _trial_run(matcher.deep_copy())
    return matcher


def _longest_chain(text: str) -> int:
    """The length of the longest chain of rules from `start`. A chain ends at a rule that is on it."""
    lines = (line.partition(": ") for line in text.split("\n"))
    uses = {name: _RULE.findall(body) for name, _, body in lines if not name.startswith("T")}
    heights, path = {"start": 0}, [("start", iter(uses["start"]))]
    while path:
        rule, unvisited = path[-1]
        if used := next((name for name in unvisited if name not in heights), None):
            heights[used] = 0
            path.append((used, iter(uses[used])))
        else:
            heights[rule] = 1 + max((heights[name] for name in uses[rule]), default=0)
            path.pop()
    return heights["start"]


def _trial_run(matcher: LLMatcher) -> None:
    """Generate a few bytes under the grammar, since a small one can still be slow at every step."""
    deadline = time.thread_time() + _TRIAL_SECONDS
    for _ in range(_TRIAL_BYTES):
        # The highest ASCII byte that is allowed, or -1.
        byte = len(matcher.compute_logit_bias()[:0x7F].rstrip(b"\0")) - 1
        if time.thread_time() > deadline or _PAST_A_LIMIT.search(matcher.get_error()):
            raise ValueError(_TOO_COSTLY)
        if byte < 0 or not matcher.consume_token(byte):
            return
