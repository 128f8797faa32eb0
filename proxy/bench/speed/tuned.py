"""The section `tuned`: our default flags against llama-server's, and against its best flags.

The servers run one after another, so that each has the whole card, however small that is. Both get
`--parallel 32` for the rows of 16 and 32 streams. The rows for calls need a trained model.
"""

import shutil
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from statistics import median

from proxy.bench.peer import running_peer
from proxy.bench.speed import workloads
from proxy.bench.speed.figures import BARE, OURS, Figure, Rates, ratio, shared_flags
from proxy.bench.speed.in_process import InProcessModel
from proxy.core.errors import InputError
from proxy.core.settings import NO_PROJECTOR, ModelSettings
from proxy.support.child import serving
from proxy.support.client import Client

TUNED_FLAGS = ("-bs -ub 2048", "--spec-default")
"""They suit a model that is wholly on the GPU."""

_ONE, _PREFILL, _CALLS, _COPIES = "One stream", "A long prompt", "Short calls", "Code copied"
_DEFAULT, _BEST = "llama-server", "llama-server at its best"
_MANY_STREAMS = (16, 32)
_TARGETS = {_ONE: 0.9, _PREFILL: 0.9, _COPIES: 3.0}
"""As multiples of the tuned figure. That of any other row is 1."""
_LEAST_AGAINST_BARE = 0.92
_SEED = 1
"""A seeded story gets no drafts from us. A small model repeats itself, so they would flatter us."""
_PROMPT_WORDS = 3300
"""They are about 4,000 tokens."""

_Start = Callable[[int | None], AbstractContextManager[Client]]
"""Runs a server that takes this many requests at once, or else as many as it does by default."""


class TunedComparison:
    """`peer` is llama-server's command, and `tunings` are its sets of flags. Each row takes the best."""

    def __init__(
        self,
        model: Path,
        settings: ModelSettings,
        peer: Sequence[str],
        tunings: Sequence[Sequence[str]],
        repeats: int,
    ) -> None:
        if peer and not shutil.which(peer[0]):
            raise InputError(f"--llama-server: there is no program {peer[0]!r}")
        self._model = model
        self._settings = settings
        self._peer = peer
        self._tunings = tunings
        self._repeats = repeats
        self._tokens = self._words = 0
        """The lengths of an answer and of the long prompt. Our own server's speed sets them."""
        self.device = ""

    def figures(self) -> Iterator[Figure]:
        ours = self._measure(self._ours)
        peers = [[], *self._tunings] if self._peer else []
        found = [self._measure(partial(self._theirs, flags)) for flags in peers]
        # It comes last, since a GPU's driver keeps memory for as long as this process lives.
        with InProcessModel(self._model, self._settings, None) as model:
            bare = self._rounds(lambda _: model.bare_decode_rate(self._tokens))
            self.device = model.device
        for row, own in ours.items():
            yield Figure(f"{row}, default flags", median(own), "tokens/s")
            if row == _ONE:
                yield ratio(row, {OURS: own, BARE: bare}, BARE, _LEAST_AGAINST_BARE)
            if theirs := [each[row] for each in found if row in each]:
                sides = {OURS: own, _DEFAULT: theirs[0], _BEST: max(theirs, key=median)}
                if row in found[0]:
                    yield ratio(row, sides, _DEFAULT, None)
                yield ratio(row, sides, _BEST, _TARGETS.get(row, 1.0))

    def _measure(self, start: _Start) -> Rates:
        """The rows for calls are left out if the model writes none, as with generated weights."""
        found = {}
        with start(None) as client:
            first = workloads.decode_rate(client, 99, 24)  # which also warms the server up
            if not self._tokens:
                self._tokens, context = (
                    workloads.decode_tokens(first),
                    client.model()["context_length"],
                )
                self._words = min(16 * self._tokens, _PROMPT_WORDS, context // 8)
            found[_ONE] = self._rounds(
                partial(workloads.decode_rate, client, tokens=self._tokens, seed=_SEED)
            )
            found[_PREFILL] = self._rounds(
                lambda _: workloads.prefill_rate(client, workloads.filler(self._words))
            )
            found |= self._streams(client, 4)
            for row, bodies in (
                (_CALLS, workloads.short_calls()),
                (_COPIES, workloads.long_copies()),
            ):
                answers = [
                    workloads.cached_answer(client, body) for body in bodies[: 2 * self._repeats]
                ]
                if not any(answer.calls for answer in answers):
                    break
                found[row] = list(map(workloads.rate_of, answers))
        with start(max(_MANY_STREAMS)) as client:
            workloads.decode_rate(client, 99, 24)
            for count in _MANY_STREAMS:
                found |= self._streams(client, count)
        return found

    def _streams(self, client: Client, count: int) -> Rates:
        rate = partial(
            workloads.streams_rate, client, tokens=self._tokens, streams=count, seed=_SEED
        )
        return {f"{count} streams": self._rounds(lambda number: rate(count + number))}

    def _rounds(self, rate: Callable[[int], float]) -> list[float]:
        return list(map(rate, range(self._repeats)))

    @contextmanager
    def _ours(self, parallel: int | None) -> Iterator[Client]:
        flags = ["--cache-dir", str(self._settings.cache_dir), "--cache-disk", "0"]
        flags += ["--mmproj", NO_PROJECTOR, *shared_flags(self._settings, parallel)]
        with serving(self._model, *flags) as child:
            yield Client(child.url)

    @contextmanager
    def _theirs(self, flags: Sequence[str], parallel: int | None) -> Iterator[Client]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [*self._peer, "-m", str(self._model), "--port", str(port), "--jinja"]
        command += ["--kv-unified", *shared_flags(self._settings, parallel), *flags]
        with running_peer(command, client := Client(f"http://127.0.0.1:{port}")):
            yield client
