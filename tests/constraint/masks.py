"""Guides and matchers on the tests' small vocabularies."""

from functools import cache

from proxy.constraint.grammar.matcher import Matcher, Tokens
from proxy.constraint.guide import Guide, GuideRules
from proxy.parsing import Scanner

_tokens = cache(Tokens)


def matcher_for(words, format, target, begun=""):
    return Matcher.after(_tokens(words), format, target, begun)


def guide_for(format, words, tools, matcher=None, **plan):
    return Guide(words, format, GuideRules(**plan), tools, Scanner(format, tools), [], matcher)


def lowest_allowed(mask):
    return int(mask.argmax())


def refused(matcher, words, text):
    """The text up to the first token that the matcher does not let through, or None."""
    tokens = [*words.tokenize(text, True), words.eos]
    for index, token in enumerate(tokens):
        if matcher.choose(token, lowest_allowed) != token:
            return b"".join(words.pieces[t] for t in tokens[: index + 1])
        matcher.accept([token])
    return None
