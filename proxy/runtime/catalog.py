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

    def choose(self, name: object, kind: Kind | None = None) -> ModelCard:
        """The model of that name or alias, or of the longest pattern, or else the first of `kind`.

        A name is only ever compared, so no request can make the server open or fetch anything.
        """
        able = [card for card in self.cards.values() if kind in (None, card.kind)]
        if kind and not able:
            raise RequestError(_HOW_TO_ADD[kind], "model", "model_not_found")
        if not isinstance(name, str) or len(name) > _LONGEST_NAME:
            return able[0]
        bare = name.lower().removesuffix(":latest")
        spellings = (name.lower(), bare, f"{bare}:latest")
        if own := self._names.get(name) or next(
            filter(None, map(self._lowered.get, spellings)), ""
        ):
            return self._of_kind(self.cards[own], kind, able)
        matches = (
            self._lowered[p] for p in self._patterns if fnmatchcase(bare, p.replace("[", "[[]"))
        )
        return next((self.cards[each] for each in matches if self.cards[each] in able), able[0])

    @staticmethod
    def _of_kind(card: ModelCard, kind: Kind | None, able: list[ModelCard]) -> ModelCard:
        if kind and card.kind != kind:
            names = ", ".join(each.name for each in able)
            message = f"{card.name} is {_A_MODEL[card.kind]}, and this route needs {_A_MODEL[kind]}"
            raise RequestError(f"{message}: {names}", "model")
        return card
