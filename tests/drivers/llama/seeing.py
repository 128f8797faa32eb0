"""The rig for tiny models that see, and libmtmd's own way through a prompt to compare it with."""

import ctypes
import hashlib
from contextlib import closing

import numpy as np

from proxy.core.images import Image
from proxy.core.request import Sampling
from proxy.drivers import Job
from proxy.drivers.llama import binding
from proxy.drivers.llama.backend import Feed
from proxy.drivers.llama.binding.projector import mtmd
from proxy.drivers.llama.vision.encoding import Vision
from proxy.support.images import decode
from tests.drivers.llama.rig import TOLERANCE, Rig, Running
from tests.tiny_vision import noise

BATCH_SIZE = 128


class CountingProjector(binding.Projector):
    encodings = 0

    def encode(self, prepared, index):
        self.encodings += 1
        return super().encode(prepared, index)


class SeeingRig(Rig):
    """A rig with a projector. Its prompts are lists of parts: strings, images and lists of tokens."""

    def __init__(self, model, projector, *, projector_key="key", encoded=1 << 24, **options):
        self.projector = CountingProjector(projector, model, 1, BATCH_SIZE)
        self.vision = Vision(self.projector, projector_key, encoded)
        self.words = model.vocabulary()
        self.banned = [token for token in range(model.tokens) if not 97 <= token <= 122]
        super().__init__(model, words=self.words, vision=self.vision, **options)

    def image(self, seed, width=64, height=48):
        data = noise(seed, width, height)
        width, height, _ = decode(data)
        digest = hashlib.sha256(data).hexdigest()
        tokens = self.vision.tokens(digest, width, height)
        return Image(digest, width, height, "image/png", data, tokens)

    def tokens(self, parts):
        return [token for part in parts for token in self._tokens_of(part)]

    def _tokens_of(self, part):
        if isinstance(part, str):
            return self.words.tokenize(part, True)
        return part.tokens if isinstance(part, Image) else part

    def job(self, parts, count=4):
        images = [part for part in parts if isinstance(part, Image)]
        sampling = Sampling(temperature=0)
        return Job(self.tokens(parts), sampling, count, 5, images=images)

    def start(self, parts, count=4):
        running = Running(self.job(parts, count), self.banned, self.words)
        running.parts = parts
        self.scheduler.waiting.append(running.generation)
        return running

    def check(self, running):
        """Asserts that each step had the logits that it has after libmtmd's own evaluation."""
        assert running.error is None
        assert (
            running.generation.cancelled or len(running.tokens) == running.generation.job.max_tokens
        )
        if not running.tokens:
            return
        rows = self._reference([*running.parts, running.tokens[:-1]], len(running.tokens))
        for piece, row in zip(running.pieces, rows, strict=True):
            tokens, logprobs = map(np.array, zip(*piece.alternatives, strict=True))
            assert np.ptp(logprobs - row[tokens]) < 2 * TOLERANCE

    def _reference(self, parts, outputs):
        """The last rows of logits, from a fresh context and with none of our code for images."""
        position, text = 0, []
        with closing(
            binding.Context(self.model, 2048, 1, 1, batch_size=2048, max_outputs=256)
        ) as fresh:
            for part in parts:
                if not isinstance(part, Image):
                    text += self._tokens_of(part)
                    continue
                if text:
                    fresh.decode([Feed(0, position, text, 0)])
                position, text = self._evaluate(fresh, part, position + len(text)), []
            return np.array(fresh.decode([Feed(0, position, text, outputs)])[0])

    def _evaluate(self, context, image, position):
        lib, following = mtmd(), ctypes.c_int32(position)
        chunks = self.projector.prepare(decode(image.data))
        for chunk in chunks.all:
            handles = (self.projector._handle, context._handle, chunk)
            assert not lib.mtmd_helper_eval_chunk_single(
                *handles, position, 0, 2048, False, following
            )
            position = following.value
        return position

    def close(self):
        self.projector.close()
        super().close()
