"""Drivers turn a prompt's tokens into text. Everything above them knows only this interface."""

from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from proxy.core.errors import ModelError
from proxy.core.events import FinishReason
from proxy.core.images import Image
from proxy.core.request import Sampling
from proxy.core.vocabulary import Vocabulary

Mask = NDArray[np.bool_]
"""For each token of the vocabulary, whether it is allowed."""
ImageTokens = Callable[[str, int, int, int], tuple[int, ...]]

GRAMMAR = "grammar"
"""The kind of `Guide.expected` where the model has begun framing that is required, or has no rival."""


class OutOfMemoryError(ModelError):
    """RAM or a GPU had no room for a model, a context or a pass. A smaller plan may still fit."""


@dataclass(frozen=True)
class Capabilities:
    """What a driver can do. The defaults describe a model that runs in this process."""

    guides_tokens: bool = True
    """It asks `Job.guide` about each token that it samples."""
    returns_tokens: bool = True
    """Each `Piece` is one token with its true id. Otherwise only the text of a piece counts."""
    gives_logprobs: bool = True
    may_refuse: bool = False
    """It can still refuse a job that has been prepared, as another server may."""
    takes_checkpoints: bool = False
    """It can reuse a prefix only up to a checkpoint, and so has a use for `Job.branch_points`."""
    reports_progress: bool = True
    """It gives `Started` when a job leaves its queue, and `JobProgress` during a long prefill."""
    numbers_images: bool = False
    """Its projector tells the model which of a prompt's images each one is; see `Image.number`."""


@dataclass(frozen=True)
class ModelFile:
    """What a model's GGUF file says of itself. It is empty for a model that runs elsewhere."""

    size: int = 0
    """The bytes of its tensors."""
    modified: float = 0
    architecture: str = ""
    parameters: int = 0
    quantisation: str = ""
    width: int = 0
    """The length of its embedding vectors."""


@dataclass(frozen=True)
class MemoryUse:
    """The bytes that a loaded model takes by its plan."""

    ram: int = 0
    gpu: int = 0


@dataclass(frozen=True)
class ModelInfo:
    name: str
    device: str
    context_size: int
    vocabulary: Vocabulary
    template: str | None
    sampling: Sampling
    """What the model's file recommends."""
    capabilities: Capabilities = Capabilities()
    file: ModelFile = ModelFile()
    memory: MemoryUse = MemoryUse()
    projector: str = ""
    """The name of its vision projector's file. It is empty for a model that takes no images."""
    image_tokens: ImageTokens | None = None
    """With a projector that is loaded: `Image.tokens`, from an image's digest, width, height and number.

    It is quick, and any thread may call it. A size that the model cannot take raises `ImageError`.
    """
    own_name: str = ""
    """What the model's file calls it, which need not be the name that it is served under."""


class Guide(Protocol):
    """Constrains one generation, token by token.

    For each token the driver samples freely, passes the result to `choose`, and calls `accept` with
    the token that it keeps. So a mask is needed only when the model's own choice is not allowed.
    The llama.cpp driver makes these calls on its engine thread.
    """

    has_grammar: bool
    """Whether a mask may refuse many tokens. Otherwise none refuses more than one."""

    def choose(self, token: int, resample: Callable[[Mask], int]) -> int:
        """The token to keep.

        That is `token` if it is allowed. `resample` samples from the same logits under a mask.
        """

    def accept(self, token: int) -> None:
        """Move past a token, whether it was sampled or forced."""

    def forced(self) -> Sequence[int]:
        """The tokens that must come next, whatever the model would say."""

    def expected(self) -> tuple[str, bytes] | None:
        """A guess for speculative decoding: its kind, and the text that usually comes next.

        It is None unless a call is open or seems to be starting. The text may be empty.
        """


@dataclass(frozen=True)
class Job:
    """One generation from the prompt `tokens`. A turn that rewinds or adds a note has several."""

    tokens: Sequence[int]
    sampling: Sampling
    max_tokens: int
    logprobs: int | None = None
    """How many alternatives to give with each token's log probability. None asks for neither."""
    guide: Guide | None = None
    stops: frozenset[int] = frozenset()
    """The tokens that end a turn in this format, beside the model's own."""
    markers: frozenset[str] = frozenset()
    """The format's tags, whose control tokens must stay in the text."""
    checkpoint_tokens: frozenset[int] = frozenset()
    """Tokens before which the next job is likely to diverge, so that a checkpoint there pays."""
    generated: Sequence[int] = ()
    """What earlier jobs of the same turn generated, which the penalties go on counting."""
    message_ends: frozenset[int] = frozenset()
    """The tokens that end a message in the prompt without being stops."""
    branch_points: frozenset[int] = frozenset()
    """The lengths of the prompt at which a much later prompt is likely to diverge from it."""
    images: Sequence[Image] = ()
    """The images whose tokens are among `tokens`, in that order."""
    cache_salt: str = ""
    """It may share cached state only with jobs that have the same."""


@dataclass(frozen=True)
class Prefetch:
    """An answer that has ended, and how to get the start of its conversation's next prompt."""

    tokens: Sequence[int]
    """The answer's prompt, which has `prompt_length` tokens, and then the answer."""
    prompt_length: int
    complete: bool
    """Whether the model ended the answer itself. If it was cut, the client may have it continued."""
    next_job: Callable[[], Job | None]
    """Renders that start, as a job that generates nothing. It may be called on any thread."""
    cache_salt: str = ""
    dated: bool = False
    """Whether the prompt has today's date, so that it is another one after midnight."""


@dataclass(frozen=True)
class Started:
    """If sent, it precedes the first piece. A driver that cannot know these numbers yet gives zeros."""

    cached: int
    """How many of the prompt's tokens needed no prefill."""
    diverged_at: int
    """Where the prompt diverges from the closest cached one. It can be more than `cached`."""


@dataclass(frozen=True)
class JobProgress:
    """A job that has started has no piece to give yet. It follows each chunk of a long prefill."""

    evaluated: int | None
    """How many of the job's tokens are in the KV cache. None if it has lost its slot, and waits."""


@dataclass(slots=True)
class Piece:
    """One token. `text` holds whole characters only, and nothing for a stop token."""

    token: int
    text: str
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()
    """The likeliest tokens at this position, with their log probabilities."""
    inserted: bool = False
    """Whether the server wrote it without asking the model."""
    passes: int = 0
    """The forward passes that the job has taken so far, counted from the last one of prefill."""
    sampled: int | None = None
    """The token that the model chose, if a guide was asked about it."""


@dataclass(frozen=True)
class Ended:
    reason: FinishReason
    counted: tuple[int, int] | None = None
    """The numbers of cached and of generated tokens, from a driver that learns them only now."""


Output = Started | JobProgress | Piece | Ended


class Driver(Protocol):
    @property
    def info(self) -> ModelInfo: ...

    def generate(self, job: Job) -> AsyncGenerator[list[Output]]:
        """Outputs as they come, several at a time when they come fast. Closing it stops the work."""

    def close(self) -> None: ...


@runtime_checkable
class Caching(Protocol):
    """A driver whose prompt cache is in this process. Any thread may use these, and none blocks."""

    def prefetch(self, answer: Prefetch) -> None:
        """Prefill the conversation's next prompt when there is nothing else to do."""

    def prefetch_progress(self) -> tuple[int, int]:
        """How many tokens have been prefetched in all, and at most how many are still to be."""

    def store_record(self, record: bytes) -> None:
        """Keep a line of the caller's beside the cache on disk, if there is one."""

    def stored_records(self) -> list[bytes]:
        """The lines that earlier runs of this model stored, oldest first. Any may have been lost."""

    def clear(self) -> Future[None]:
        """Drop all state and records, in memory and on disk, except the state of running jobs."""

    def close(self, *, persist_all: bool = False) -> None:
        """Block until the cache is saved. `persist_all` saves short conversations too."""


@runtime_checkable
class Interruptible(Protocol):
    """A driver that tokenizes by asking another server, which blocks the calling thread."""

    def hang_up(self) -> None:
        """Make those calls fail, now and from now on, so that a silent server cannot delay exit."""
