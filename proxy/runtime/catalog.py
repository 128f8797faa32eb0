"""The models that a server was given, and which of them a request's `model` means."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from proxy.core.errors import InputError, RequestError
from proxy.core.request import Sampling
from proxy.drivers import MemoryUse, ModelFile
from proxy.support.files import matches_wildcards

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
    thinks_by_default: bool | None = None
    """What `--thinking` or `--no-thinking` has set for a request that does not say."""
    takes_images: bool = False
    takes_suffix: bool = False
    system: str = ""
    """The system prompt of a request that has none."""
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

    @property
    def may_think(self) -> bool:
        return self.thinks or not self.context_size


Aliases = Iterable[tuple[str, str]]
"""Each alias or pattern, with the name that it means. Only `ANY` can occur twice, once for each kind."""

ANY = "*"
_DEFAULT = "local"
_STOCK_EMBEDDERS = ("text-embedding-ada-002", "text-embedding-3-small", "text-embedding-3-large")
_LONGEST_NAME = 1024
"""A longer name is not matched against patterns, which would take the event loop's time."""
_A_MODEL = {"chat": "a chat model", "embedding": "an embedding model"}
_HOW_TO_ADD = {
    "chat": "this server has no chat model; name one too, as in `toolcall-proxy serve CHAT_MODEL "
    "EMBEDDING_MODEL`",
    "embedding": "this server has no embedding model; name one after the chat model, as in "
    "`toolcall-proxy serve CHAT_MODEL EMBEDDING_MODEL.gguf`",
}


class UnknownModelError(RequestError):
    status = 404

    def __init__(self, name: str, known: Iterable[str]) -> None:
        message = f"model {name[:100]!r} not found; this server has: {', '.join(known)}"
        super().__init__(message, "model", "model_not_found")


def is_stock_embedder(name: str) -> bool:
    """Whether it is the name of one of OpenAI's models, which clients send by default."""
    return _bare(name) in _STOCK_EMBEDDERS


def is_pattern(alias: str) -> bool:
    """In a pattern, `*` stands for any text and `?` for one character."""
    return "*" in alias or "?" in alias


class Catalog:
    """The card of each model by its name, and the aliases that lead to those names.

    `cards` has the default chat model first. `loaded` has the models that are in memory, each with
    the time at which it will be unloaded, or None if none is set. Only the event loop changes
    these, and never the keys of `cards`. Other threads may read them, but must copy `loaded` first.
    """

    def __init__(self, cards: Iterable[ModelCard], aliases: Aliases = ()) -> None:
        self.cards = {card.name: card for card in sorted(cards, key=lambda c: c.kind != "chat")}
        self.loaded: dict[str, float | None] = {}
        aliases = sorted(aliases, key=lambda pair: -len(pair[0].replace("*", "")))
        self._patterns = [(alias.lower(), name) for alias, name in aliases if is_pattern(alias)]
        self.names = {name: name for name in self.cards}
        """Each name, and then each alias that is no pattern, with the name that it means."""
        self.names |= {a: name for a, name in aliases if not is_pattern(a) and a not in self.cards}
        self._lowered = {alias.lower(): name for alias, name in reversed(self.names.items())}
        catching = [self.cards[name] for alias, name in aliases if alias == ANY]
        if len({card.kind for card in catching}) < len(catching):
            names = ", ".join(card.name for card in catching)
            raise InputError(
                f"only one model of a kind can have the alias {ANY}, not all of {names}"
            )

    def named(self, name: object) -> ModelCard | None:
        """The model with this very name or alias, in any case, and with or without `:latest`."""
        if not isinstance(name, str):
            return None
        bare = _bare(name)
        spellings = map(self._lowered.get, (name.lower(), bare, f"{bare}:latest"))
        return self.cards.get(self.names.get(name) or next(filter(None, spellings), ""))

    def choose(self, name: object, kind: Kind | None = None, *, exact: bool = False) -> ModelCard:
        """The model that is `named` so, or that of the longest pattern, or the default of its `kind`.

        An unknown name is an error. Only a chat model with no other beside it answers to that, unless
        the name must be `exact`. A name is only ever compared, so no request can make the server open
        or fetch anything.

        A typo must not send a prompt to an upstream, or put another model's vectors into an index.
        """
        able = {key: card for key, card in self.cards.items() if kind in (None, card.kind)}
        if kind and not able:
            raise RequestError(_HOW_TO_ADD[kind], "model", "model_not_found")
        if card := self.named(name):
            if kind and card.kind != kind:
                wrong = (
                    f"{card.name} is {_A_MODEL[card.kind]}, and this route needs {_A_MODEL[kind]}"
                )
                raise RequestError(f"{wrong}: {', '.join(able)}", "model")
            return card
        default = next(iter(able.values()))
        if not isinstance(name, str) or _bare(name) in ("", _DEFAULT):
            return default
        for pattern, meant in self._patterns if len(name) <= _LONGEST_NAME else ():
            if meant in able and matches_wildcards(_bare(name), pattern):
                return able[meant]
        embedders = [card for card in able.values() if card.kind == "embedding"]
        if embedders and is_stock_embedder(name):
            return embedders[0]
        if len(able) - len(embedders) == 1 and not exact:
            return default
        raise UnknownModelError(name, able)


def _bare(name: str) -> str:
    return name.lower().removesuffix(":latest")
