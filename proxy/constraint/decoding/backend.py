"""The interface of the two ways to enforce a grammar: llguidance in this process, or GBNF upstream."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, TypeVar

from cachetools import LRUCache

from proxy.constraint.decoding.plan import Plan, TurnPrefix
from proxy.constraint.grammar.custom_checks import check_grammars
from proxy.constraint.grammar.spec import CompiledConstraint, ConstraintSpec
from proxy.drivers import Guide
from proxy.parsing import Scanner

_MAX_CACHED_CONSTRAINTS = 16

_Compiled = TypeVar("_Compiled", bound=CompiledConstraint)


class GrammarBackend(ABC, Generic[_Compiled]):
    """Owns one model's cache of compiled constraints, since clients send the same tools every turn.

    Worker threads call it, several at once. The lock guards only the cache and is not held while
    compiling, so a slow grammar delays no other request. Two threads that miss at the same time both
    compile, and the later result stays in the cache.
    """

    def __init__(self) -> None:
        self._cache: LRUCache[str, _Compiled] = LRUCache(_MAX_CACHED_CONSTRAINTS)
        self._lock = threading.Lock()

    def compile(self, spec: ConstraintSpec) -> _Compiled:
        """Raises `RequestError` if the spec cannot be enforced."""
        key = spec.key
        with self._lock:
            compiled = self._cache.get(key)
        if compiled is None:
            check_grammars(spec.tools)
            compiled = self._compile(spec)
            with self._lock:
                self._cache[key] = compiled
        return compiled

    @abstractmethod
    def _compile(self, spec: ConstraintSpec) -> _Compiled: ...

    def enforces(self, plan: Plan) -> bool:
        """False if `for_generation` need not be asked. This is quick, so the event loop may call it."""
        return not plan.is_free

    @abstractmethod
    def for_generation(
        self, plan: Plan, new_scanner: Callable[[], Scanner], written: TurnPrefix
    ) -> Guide | str | None:
        """What enforces `plan` on the generation that continues `written`.

        That is a guide for a model in this process, and a GBNF grammar or nothing for an upstream.
        """
