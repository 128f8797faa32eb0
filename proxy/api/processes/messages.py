"""What the front and a model's process say to each other, as the methods of a `Link`'s receivers."""

from typing import Protocol

from starlette.types import Message

from proxy.api.http.middleware import Received
from proxy.api.http.replies import Failure, Json
from proxy.api.http.tallies import Tally
from proxy.drivers import MemoryUse
from proxy.drivers.llama.fit.shape import Machine
from proxy.inspector.saving import CaseWriter
from proxy.inspector.trace import Trace
from proxy.inspector.views import View
from proxy.runtime.budget import Shortage, Survey
from proxy.runtime.card import Kind, ModelCard
from proxy.runtime.spec import ModelSpec


class ToHost(Protocol):
    """What the front asks of a model's process. `runtime.room` explains the first four."""

    async def free_memory(self, specs: list[ModelSpec]) -> Machine | None: ...

    async def kind_of(self, spec: ModelSpec) -> Kind: ...

    async def survey(
        self, spec: ModelSpec, machine: Machine | None, others: list[MemoryUse] | None
    ) -> Survey: ...

    async def shortage(
        self, spec: ModelSpec, surveyed: Survey, loaded: list[MemoryUse]
    ) -> Shortage | None: ...

    async def load(
        self, spec: ModelSpec, surveyed: Survey, loaded: list[MemoryUse], unloaded: list[MemoryUse]
    ) -> tuple[ModelCard, CaseWriter | None]: ...

    def restore_traces(self, limit: int, traces: list[Trace]) -> None:
        """Before the load: how many traces to keep, and those of the model's earlier processes."""

    def answer(self, id: int, request: Received) -> None: ...

    def cancel(self, id: int) -> None:
        """Nobody waits for that request's response any more."""

    async def running_rows(self) -> list[Json]: ...

    async def view(self, id: int, view: View) -> Json | None: ...

    async def forget(self, stored_as: str) -> None:
        """Drop the trace of a response that has been deleted."""

    async def clear_cache(self) -> None: ...

    async def prefetch_progress(self) -> tuple[int, int]: ...

    async def close(self) -> int:
        """Write the prompt cache to disk. Gives the number of tokens that were read ahead."""


class ToFront(Protocol):
    """What a model's process tells the front, or asks of it."""

    def accepted(self, id: int) -> None:
        """The request has arrived. Until then, it may safely be sent to another process."""

    def respond(self, id: int, message: Message | Failure) -> None:
        """The next ASGI message of the response, or the error with which the request is refused."""

    def answer_began(self) -> None: ...

    def answer_ended(self, tally: Tally) -> None: ...

    def keep_trace(self, trace: Trace) -> None: ...

    def write_response(self, id: str, entry: bytes) -> None: ...

    async def read_response(self, id: str, lines: int | None) -> bytes | None: ...
