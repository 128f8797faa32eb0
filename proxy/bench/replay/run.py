"""Sends a run to one server, with the pauses, restarts and dates that the run asks for."""

import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass, field

from proxy.bench.replay.client import ReplayClient
from proxy.bench.replay.misses import MissExplainer
from proxy.bench.replay.recording import NEXT_DAY, RESTART, Recorded
from proxy.bench.replay.servers import OwnServer, Server
from proxy.support.client import ServerError

TOOL_SECONDS = 0.2
"""From an answer that was a call to the next request.

The replay cuts that answer short, and the server takes a cut answer for one that the user may reply
to. But it reads ahead for it only after half a second, so within a task it never begins.
"""

_NIGHT_SECONDS = 1.5
"""Long enough for an idle server to notice the new date."""
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Pace:
    max_tokens: int
    think_seconds: float
    """The longest that the server may read ahead before an action of the user."""


@dataclass
class Outcome:
    """What one request cost on one server. The fields are part of the JSON file's format.

    A request that failed has an `error`, and None for its prompt's figures.
    """

    prompt_tokens: int | None = None
    waited_tokens: int | None = None
    first_token_seconds: float | None = None
    read_ahead_tokens: int = 0
    """Those that the idle server prefilled between the request before and this one."""
    think_seconds: float = 0.0
    """How long this request was held back to let the server do that."""
    why: str | None = None
    """Why the cache missed. Only our own server shows the prompts from which that is found."""
    remarks: list[str] = field(default_factory=list)
    error: str | None = None


def replay_run(run: list[Recorded], server: Server, pace: Pace) -> list[Outcome]:
    """An outcome for each request. If the server is lost, it is the error of all that are left."""
    outcomes: list[Outcome] = []
    name = "our server" if isinstance(server, OwnServer) else "the other server"
    with ExitStack() as stack:
        try:
            replay = _Replay(server, pace, stack)
            for number, recorded in enumerate(run, 1):
                print(f"Request {number} of {len(run)}, to {name}", file=sys.stderr)
                outcomes.append(replay.send(recorded, is_first=number == 1))
        except ServerError as error:
            outcomes += [Outcome(error=str(error)) for _ in run[len(outcomes) :]]
    return outcomes


class _Replay:
    """Owns the client of the running server, which `stack` stops when it is closed.

    `_counted` is the server's count of tokens read ahead, as far as outcomes have reported it.
    """

    def __init__(self, server: Server, pace: Pace, stack: ExitStack) -> None:
        self._server = server
        self._pace = pace
        self._stack = stack
        self._explainer = MissExplainer() if isinstance(server, OwnServer) else None
        self._answered_at = 0.0
        self._start()

    def _start(self) -> None:
        if footprint := self._server.footprint:
            self._stack.enter_context(footprint.measuring())
        self._client: ReplayClient = self._stack.enter_context(self._server.running())
        self._counted = self._client.prefetch().total

    def send(self, recorded: Recorded, *, is_first: bool) -> Outcome:
        """The user thinks before a restart, and not after it, as when a laptop is shut down."""
        outcome = Outcome()
        if not is_first:
            time.sleep(max(self._answered_at + TOOL_SECONDS - time.perf_counter(), 0))
            is_night = recorded.begins_phase and recorded.phase == NEXT_DAY
            if is_night and self._server.set_date(next_day=True):
                time.sleep(min(_NIGHT_SECONDS, self._pace.think_seconds))
            self._pause(outcome, self._pace.think_seconds if recorded.follows_user else None)
            if recorded.begins_phase and recorded.phase == RESTART:
                self._restart(outcome)
        if not self._server.set_date(next_day=recorded.phase == NEXT_DAY):
            outcome.remarks.append("its date was not moved")
        try:
            measured = self._client.measure(recorded, self._pace.max_tokens)
        except ServerError as error:
            if not error.status:
                raise
            outcome.error = " ".join(str(error).removeprefix(self._client.url).split())
            return outcome
        self._answered_at = time.perf_counter()
        outcome.prompt_tokens = measured.prompt_tokens
        outcome.waited_tokens = measured.prompt_tokens - measured.cached_tokens
        outcome.first_token_seconds = measured.first_seconds
        if self._explainer:
            outcome.why = self._explainer.explain(recorded.request, self._client.last_trace())
        return outcome

    def _pause(self, outcome: Outcome, limit: float | None) -> None:
        """Wait for the server to finish reading ahead. With no `limit`, only count what it read."""
        began, state = time.perf_counter(), self._client.prefetch()
        while state.pending and limit is not None:
            if outcome.think_seconds >= limit:
                outcome.remarks.append(f"{state.pending:,} tokens were left to read ahead")
                break
            time.sleep(min(_POLL_SECONDS, limit - outcome.think_seconds))
            state = self._client.prefetch()
            outcome.think_seconds = time.perf_counter() - began
        outcome.read_ahead_tokens, self._counted = state.total - self._counted, state.total

    def _restart(self, outcome: Outcome) -> None:
        if self._server.can_restart:
            self._stack.close()
            self._start()
        outcome.remarks.append("restarted" if self._server.can_restart else "not restarted")
