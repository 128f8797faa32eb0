"""A driver whose model wishes to write given texts, and a small vocabulary for it."""

import asyncio
import re
from collections import deque
from functools import cache

import numpy as np

from proxy.core.images import without_embeddings
from proxy.core.request import Sampling
from proxy.core.vocabulary import Vocabulary, any_of
from proxy.drivers import ModelInfo, Started
from proxy.drivers.llama.generation import Generation
from proxy.formats import load_format
from proxy.prompt.template.sandbox import CHATML

_TAG = re.compile(r"""\]<\]\w+\[>\[|<[^<>\s=]+>|\[/?[A-Z_]+\]""")
END = "<|im_end|>"
_WORDS = ['{"', '":', ' "', '",', '"}', "}}", "}]", ">\n", "\n<", "</", ".<", ">The", "name", "tool", "_call", " the", "  ", "\n\n", "arguments", "é"]  # fmt: skip
_WORD = re.compile(f"({any_of(_WORDS).pattern})")


def vocabulary(controls=(), stops=(END,)):
    texts = list(dict.fromkeys(["<|im_start|>", *stops, *controls]))
    pieces = [bytes([byte]) for byte in range(256)] + [t.encode() for t in _WORDS + texts]
    ids = {piece: token for token, piece in enumerate(pieces)}
    special = re.compile(f"({any_of(texts).pattern})")
    known = {text: [ids[text.encode()]] for text in _WORDS + texts}

    def tokenize(text, continues):
        tokens = []
        for index, part in enumerate(special.split(text)):
            for run in [part] if index % 2 else _WORD.split(part):
                tokens += known.get(run) or run.encode()
        return tokens

    by_text = {text: ids[text.encode()] for text in texts}
    stop_tokens = frozenset(by_text[text] for text in stops)
    return Vocabulary(pieces, by_text, {}, stop_tokens, tokenize, eos=by_text[stops[0]])


@cache
def vocabulary_for(format, control):
    """With `control`, each of the format's tags is one control token."""
    loaded = load_format(format)
    tags = _TAG.findall(" ".join(loaded.tags - set(loaded.stops)))
    return vocabulary(sorted(set(tags)) if control else ())


def wandering(words, random):
    """Logits of a model that knows nothing, but likes the tokens that end things."""
    closing = np.array([any(c in p for c in b"\"'}])<>") for p in words.pieces]) * 3.0
    closing[list(words.controls.values())] = 4.5
    return lambda: (random.normal(size=len(closing)) + closing).astype(np.float32)


class ScriptedDriver:
    """Each job takes the next script. Once held off its script, or given None, the model wanders."""

    def __init__(self, *scripts, words=None, template=CHATML, context=200_000, pause=0.0):
        self.scripts = deque(scripts)
        self.info = ModelInfo(
            "scripted", "none", context, words or vocabulary(), template, Sampling(temperature=0)
        )
        self.jobs = []
        self.running = self.written = 0
        self.pause = pause
        self._lookahead = 2 * max(map(len, self.info.vocabulary.pieces))
        """Enough for the next token, and for a control token that begins inside it."""

    def prompt(self, index=-1):
        tokens = without_embeddings(self.jobs[index].tokens)
        return b"".join(self.info.vocabulary.pieces[t] for t in tokens).decode()

    async def generate(self, job):
        self.jobs.append(job)
        words = self.info.vocabulary
        script = self.scripts.popleft() if len(self.scripts) > 1 else self.scripts[0]
        script = script(self.prompt()) if callable(script) else script
        generation = Generation(job, words, None)
        wander = wandering(words, np.random.default_rng(len(self.jobs)))
        self.running += 1
        try:
            yield [Started(0, 0)]
            if isinstance(script, Exception):
                raise script
            rest = None if script is None else script.encode()
            while not generation.ended:
                logits, length = wander(), len(generation.tokens)
                if rest is not None:
                    logits[self._next(rest)] = 100
                generation.advance([logits], [])
                if rest is not None:
                    written = b"".join(words.pieces[t] for t in generation.tokens[length:])
                    rest = rest[len(written) :] if rest.startswith(written) else None
                outputs, generation.outputs = generation.outputs, []
                self.written += 1
                await asyncio.sleep(self.pause)
                yield outputs
        finally:
            self.running -= 1

    def _next(self, rest):
        words = self.info.vocabulary
        if not rest or 0x80 <= rest[0] < 0xC0:
            return rest[0] if rest else words.eos
        return words.tokenize(rest[: self._lookahead].decode(errors="ignore"), True)[0]

    def close(self):
        pass
