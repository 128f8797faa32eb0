"""What clients are told about a model. All of it is known without loading the weights."""

from dataclasses import dataclass, field
from typing import Literal

from proxy.core.request import Sampling
from proxy.drivers import MemoryUse, ModelFile

Kind = Literal["chat", "embedding"]


@dataclass(frozen=True)
class ModelCard:
    """Plain data about one served model. The fields from `format` on are those of a chat model."""

    name: str
    kind: Kind
    context_size: int = 0
    """For an embedding model, the most tokens that one text may have."""
    parallel: int = 1
    device: str = ""
    file: ModelFile = field(default_factory=ModelFile)
    memory: MemoryUse = field(default_factory=MemoryUse)
    """What it takes while it is loaded."""
    format: str = ""
    grammar: str | None = None
    """The text of the format's grammar file, unless the format is built in."""
    template: str = ""
    thinks: bool = False
    thinks_by_default: bool = False
    """Whether `--thinking` turns it on for a request that does not say."""
    takes_images: bool = False
    bos: str = ""
    eos: str = ""
    sampling: Sampling = field(default_factory=Sampling)
    """What a request gets where it sets nothing itself, as is `max_tokens`."""
    max_tokens: int | None = None
    sampling_sources: tuple[tuple[str, str], ...] = ()
    """The name of each value in `sampling`, with where it comes from."""

    @property
    def may_take_images(self) -> bool:
        """Nothing is known of a model that could not be read at the start, until it has loaded."""
        return self.takes_images or not self.context_size
