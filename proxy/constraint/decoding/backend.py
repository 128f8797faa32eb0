"""The interface of the two ways to enforce a grammar: llguidance in this process, or GBNF upstream."""

import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

from proxy.constraint.decoding.plan import Plan, TurnPrefix
from proxy.constraint.grammar.custom_checks import check_grammars
from proxy.constraint.grammar.spec import CompiledConstraint, ConstraintSpec
from proxy.drivers import Guide
from proxy.parsing import Scanner

_KEPT = 16

_Compiled = TypeVar("_Compiled", bound=CompiledConstraint)


class GrammarBackend(ABC, Generic[_Compiled]):
    """Keeps what it compiled, for the requests that come with the same tools."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, _Compiled] = OrderedDict()
        self._lock = threading.Lock()

    def compile(self, spec: ConstraintSpec) -> _Compiled:
        key = spec.key
        with self._lock:
            compiled = self._kept.pop(key, None)
        if compiled is None:
            check_grammars(spec.tools)
            compiled = self._compile(spec)
        with self._lock:
            self._kept[key] = compiled
            if len(self._kept) > _KEPT:
                self._kept.popitem(last=False)
        return compiled

    @abstractmethod
    def _compile(self, spec: ConstraintSpec) -> _Compiled: ...

    @abstractmethod
    def for_generation(
        self, plan: Plan, new_scanner: Callable[[], Scanner], written: TurnPrefix
    ) -> Guide | str | None:
        """What holds one generation to `plan`: a guide, or a grammar in GBNF."""
