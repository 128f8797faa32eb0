"""The models that a server was given, and which of them a request's `model` means."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from proxy.core.errors import RequestError
from proxy.runtime.card import Kind, ModelCard

_LONGEST_NAME = 1024
"""A longer name is not matched against patterns, which would take the event loop's time."""
_A_MODEL = {"chat": "a chat model", "embedding": "an embedding model"}
_HOW_TO_ADD = {
    "chat": "this server has no chat model; name one too, as in `toolcall-proxy serve CHAT_MODEL "
    "EMBEDDING_MODEL`",
    "embedding": "this server has no embedding model; name one after the chat model, as in "
    "`toolcall-proxy serve CHAT_MODEL EMBEDDING_MODEL.gguf`",
}


def is_pattern(alias: str) -> bool:
    """In a pattern, `*` stands for any text and `?` for one character."""
    return "*" in alias or "?" in alias


class Catalog:
    """Owns the card of each model by its name, and the aliases that lead to those names.

    `cards` has the default chat model first. `loaded` has the models that are in memory, each with
    the time at which it will be unloaded, or None if none is set. Only the event loop changes
    these, and never the keys of `cards`. Other threads may read them, but must copy `loaded` first.
    """

    def __init__(
        self, cards: Iterable[ModelCard], aliases: Mapping[str, str] | None = None
    ) -> None:
        """`aliases` gives the name that each alias or pattern means."""
        self.cards = {card.name: card for card in sorted(cards, key=lambda c: c.kind != "chat")}
        self.loaded: dict[str, float | None] = {}
        self._names = dict(aliases or {}) | {name: name for name in self.cards}
        self._lowered = {alias.lower(): name for alias, name in self._names.items()}
        patterns = (alias for alias in aliases or () if is_pattern(alias))
        self._patterns = sorted(map(str.lower, patterns), key=lambda p: -len(p.replace("*", "")))

    def named(self, name: object) -> ModelCard | None:
        """The model with this very name or alias, in any case, and with or without `:latest`."""
        if not isinstance(name, str):
            return None
        bare = _bare(name)
        spellings = map(self._lowered.get, (name.lower(), bare, f"{bare}:latest"))
        return self.cards.get(self._names.get(name) or next(filter(None, spellings), ""))

    def choose(self, name: object, kind: Kind | None = None) -> ModelCard:
        """The model that is `named` so, or that of the longest pattern, or else the first of `kind`.

        A name is only ever compared, so no request can make the server open or fetch anything.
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
        if isinstance(name, str) and len(name) <= _LONGEST_NAME:
            for pattern in self._patterns:
                card = able.get(self._lowered[pattern])
                if card and fnmatchcase(_bare(name), pattern.replace("[", "[[]")):
                    return card
        return next(iter(able.values()))


def _bare(name: str) -> str:
    return name.lower().removesuffix(":latest")
