"""The seam between the API and a model. Everything that crosses it is plain data.

A `Model` runs in this process (`in_process.py`) or in one of its own (`remote/`), and the API cannot
tell which. A slow load is a call that has not yet answered, and a crash is an exception in that call.
"""

from collections import Counter
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from proxy.core.events import Repair
from proxy.core.request import Request, Sampling, new_request_id
from proxy.drivers.embedding import Vectors
from proxy.runtime.catalog import Catalog, ModelCard
from proxy.turn.events import TurnEvent
from proxy.turn.snapshot import PromptAnalysis, PromptSnapshot, TurnSnapshot

Inputs = str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]]
"""One text to embed or several, each as a string or as token ids."""


@dataclass(frozen=True)
class GenerationTask:
    """A request, and how many answers to it are wanted."""

    request: Request
    choices: int = 1
    raw_prompts: Sequence[str | list[int]] = ()
    """These take the place of the messages, with no template and no parser. Each gets `choices`."""
    is_traced: bool = False
    """Whether its turns' snapshots go to `Models.on_snapshot`."""
    id: str = field(default_factory=new_request_id)

    @property
    def answers(self) -> int:
        return self.choices * max(len(self.raw_prompts), 1)


@dataclass(frozen=True)
class Loading:
    """The task has to wait for its model to be loaded."""


@dataclass(frozen=True)
class Accepted:
    """The task has passed every check, and its prompt is tokenized."""

    prompt_tokens: int
    may_refuse: bool
    """Whether an upstream server can still reject the task, until its first events."""
    image_sizes: dict[str, tuple[int, int]]
    """The width and height of each image that the model sees, by its digest."""
    sampling: Sampling
    """The request's own values, with the defaults that apply to it."""
    load_seconds: float = 0


Update = Loading | Accepted | tuple[int, list[TurnEvent]]
"""After `Accepted`, each update is the index of an answer with that answer's next events."""


@dataclass(frozen=True)
class EmbeddingTask:
    inputs: Inputs
    param: str
    """The field of the request that held the inputs, for errors."""
    dimensions: int | None = None
    truncate: bool = False
    """Whether a string that is too long loses its end. Token ids are never cut."""


@dataclass(frozen=True)
class Embedded:
    vectors: Vectors
    tokens: int
    notes: tuple[Repair, ...] = ()
    """A report for each text that was cut."""
    load_seconds: float = 0


class Model(Protocol):
    """One model, for the event loop. A request that it cannot serve raises `RequestError`.

    Cancelling a call, or closing the generator, stops the work.
    """

    @property
    def card(self) -> ModelCard: ...

    def generate(self, task: GenerationTask) -> AsyncGenerator[Update]:
        """The updates of all the task's answers. Each answer's last event is `Finished`."""

    async def embed(self, task: EmbeddingTask) -> Embedded: ...

    async def load(self) -> None:
        """Do nothing but have the model in memory."""

    async def preview(self, request: Request) -> tuple[str, int]:
        """All that the model would be given, and its size in tokens, even if that is too long."""

    async def tokenize(
        self, text: str, *, add_bos: bool, parse_controls: bool, with_pieces: bool
    ) -> list[tuple[int, bytes]]:
        """Each token's id, and its bytes if they are asked for."""

    async def detokenize(self, tokens: list[int]) -> str: ...

    async def publish_snapshots(self) -> None:
        """Give `Models.on_snapshot` the present state of each traced turn. It causes no load."""

    async def analyse_prompt(self, prompt: PromptSnapshot, turn: TurnSnapshot) -> PromptAnalysis:
        """It causes no load either, so it is empty for a model that is not in memory."""


class Models(Protocol):
    """All the models of a server. `loads` and `crashes` count by their names."""

    catalog: Catalog
    loads: Counter[str]
    crashes: Counter[str]
    can_unload: bool
    on_snapshot: Callable[[TurnSnapshot], None]
    """It hears of a traced turn when that has begun, when it has ended, and in between on request.

    A cancelled turn's last snapshot can come after its generator was closed.
    """

    def model(self, name: str, keep_alive: float | None = None) -> Model:
        """`keep_alive` is for how many idle seconds it is to stay loaded. Any thread may call this."""

    async def unload(self, name: str) -> None:
        """Unload a model now, or else as soon as it is idle, without waiting for that."""

    async def clear_caches(self) -> None: ...

    async def prefetch_progress(self) -> tuple[int, int]:
        """How many tokens all models have prefetched, and at most how many they still have to."""
