"""Keeping a template's inner loops over the history from making each step quadratic.

Some templates look through all messages for each message, as to find the call that a result answers.
Two rewrites of such a loop leave its output as it is:

- Jinja once had no `break`, so a loop may set a flag and then idle to the end. It gets the `break`.
- A loop whose outcome depends only on the messages and a few plain values goes on from where it ended
  in the conversation's last rendering, and so sees only the new messages.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from jinja2 import Undefined, nodes
from jinja2.utils import Namespace

RESUME = "_resume_scan"
"""The variable that must hold `Scans.resume` when a rewritten template is rendered."""

_ITEMS, _SKIPPED = "_scanned_items", "_scanned_before"
_CHANGING_METHODS = frozenset(
    {"append", "clear", "extend", "insert", "pop", "popitem", "remove", "reverse", "setdefault"}
    | {"sort", "update"}
)
_MACRO_NAMES = ("caller", "kwargs", "varargs")
_PLAIN = (str, int, bool, type(None), Undefined)
_MIN_MESSAGES = 16
"""A shorter history is not worth remembering."""
_RENDERINGS = 16
"""How many renderings are remembered. A request may take two, and conversations take turns."""


def rewrite_loops(tree: nodes.Template) -> bool:
    """Rewrite the loops in place, and return whether one of them now needs `RESUME`."""
    for loop in tree.find_all(nodes.For):
        _break_when_idle(loop)
    constants = (node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str))
    names = {*constants, *(node.attr for node in tree.find_all(nodes.Getattr))}
    if names & _CHANGING_METHODS:  # the template may change the messages while it runs
        return False
    repeated = tree.find_all((nodes.For, nodes.Macro))
    scans = {id(loop): loop for outer in repeated for loop in outer.find_all(nodes.For)}
    scans = {key: loop for key, loop in scans.items() if _can_resume(loop)}
    for parent in [tree, *tree.find_all(nodes.Stmt)]:
        for field in ("body", "else_"):
            body = getattr(parent, field, [])
            body[:] = [_resumed(node) if id(node) in scans else node for node in body]
    return bool(scans)


def _break_when_idle(loop: nodes.For) -> None:
    """If the body only tests a flag and does nothing, each later round would do the same."""
    if loop.else_ or len(loop.body) != 1 or not isinstance(choice := loop.body[0], nodes.If):
        return
    test = [choice.test, *choice.test.find_all(nodes.Node)]
    is_flag = all(isinstance(node, nodes.Name | nodes.Getattr | nodes.Not) for node in test)
    if is_flag and not _names(choice.test) & {"loop", *_names(loop.target)}:
        if not choice.body:
            choice.body.append(nodes.Break(lineno=choice.lineno))
        elif not (choice.elif_ or choice.else_):
            choice.else_.append(nodes.Break(lineno=choice.lineno))


def _can_resume(loop: nodes.For) -> bool:
    """The loop must run over the messages to their end, and ask `loop` for nothing but the index."""
    items = loop.iter.node if isinstance(loop.iter, nodes.Getitem) else loop.iter
    if not (isinstance(items, nodes.Name) and "messages" in items.name):
        return False
    inside = list(_own_nodes(loop.body))
    uses = sum(isinstance(node, nodes.Name) and node.name == "loop" for node in inside)
    return not (
        loop.else_
        or loop.test
        or loop.recursive
        or uses > sum(map(_is_index, inside))
        or any(isinstance(node, nodes.Break) for node in inside)
        or _names(loop).intersection(_MACRO_NAMES)
    )


def _resumed(loop: nodes.For) -> nodes.CallBlock:
    """The loop, as the body of a call to `Scans.resume`, which hands it the items that are left."""
    for node in list(_own_nodes(loop.body)):
        for field, value in node.iter_fields():
            shifted = (
                [_shifted(each) for each in value] if isinstance(value, list) else _shifted(value)
            )
            setattr(node, field, shifted)
    free = sorted(set().union(*map(_names, loop.body)) - {"loop", _SKIPPED, *_names(loop.target)})
    values = nodes.List([nodes.Name(name, "load") for name in free])
    arguments = [nodes.Const(id(loop)), loop.iter, values]
    call = nodes.Call(nodes.Name(RESUME, "load"), arguments, [], None, None)
    loop.iter = nodes.Name(_ITEMS, "load")
    parameters = [nodes.Name(name, "param") for name in (_ITEMS, _SKIPPED)]
    block = nodes.CallBlock(call, parameters, [], [loop])
    block.set_lineno(loop.lineno)
    return block


def _shifted(node: Any) -> Any:
    return nodes.Add(node, nodes.Name(_SKIPPED, "load")) if _is_index(node) else node


def _is_index(node: Any) -> bool:
    is_attribute = isinstance(node, nodes.Getattr) and node.attr in ("index", "index0")
    return is_attribute and node.node == nodes.Name("loop", "load")


def _own_nodes(body: list[nodes.Node]) -> Iterator[nodes.Node]:
    """All within a loop's body, apart from the bodies of other loops, where `loop` is another."""
    for node in body:
        yield node
        excluded = ("body",) if isinstance(node, nodes.For) else None
        yield from _own_nodes(list(node.iter_child_nodes(exclude=excluded)))


def _names(node: nodes.Node) -> set[str]:
    found = [node, *node.find_all((nodes.Name, nodes.NSRef))]
    return {each.name for each in found if isinstance(each, nodes.Name | nodes.NSRef)}


class _Outcome(NamedTuple):
    output: str
    namespaces: list[dict[str, Any]]


class Scans:
    """The scans of one rendering. Once that is over they never change, so they need no lock."""

    def __init__(self, messages: list[Any], earlier: "list[Scans]") -> None:
        self._messages = messages
        self._texts = list(map(repr, messages))
        """Messages are compared as text, since as values `1` would equal `true`."""
        self._outcomes: dict[str, _Outcome] = {}
        begun = (each for each in earlier if each._texts == self._texts[: len(each._texts)])
        self.continued = max(begun, key=lambda each: len(each._texts), default=None)

    def resume(
        self, number: int, items: Any, values: list[Any], caller: Callable[[Any, int], str]
    ) -> str:
        """The output of loop `number` over `items`. `values` are those of all that its body names."""
        namespaces = [value._Namespace__attrs for value in values if isinstance(value, Namespace)]
        plain = [value for value in values if not isinstance(value, Namespace)]
        start = len(self._messages) - len(items) if isinstance(items, list) else -1
        if start < 0 or items != self._messages[start:] or not _are_plain(plain, namespaces):
            return caller(items, 0)
        key, output, skipped = repr((number, start, values)), "", 0
        if self.continued and (outcome := self.continued._outcomes.get(key)):
            output, skipped = outcome.output, len(self.continued._texts) - start
            for namespace, attributes in zip(namespaces, outcome.namespaces, strict=True):
                namespace.update(attributes)
        output += caller(items[skipped:], skipped)
        if _are_plain([], namespaces):
            self._outcomes[key] = _Outcome(output, [dict(each) for each in namespaces])
        return output


def _are_plain(values: list[Any], namespaces: list[dict[str, Any]]) -> bool:
    inner = (value for namespace in namespaces for value in namespace.values())
    return all(type(value) in _PLAIN for value in (*values, *inner))


class ScanCache:
    """The scans of one template's latest renderings, behind a lock."""

    def __init__(self) -> None:
        self._latest: deque[Scans] = deque(maxlen=_RENDERINGS)
        self._lock = threading.Lock()

    @contextmanager
    def rendering(self, messages: list[Any]) -> Iterator[Scans]:
        with self._lock:
            earlier = list(self._latest)
        yield (scans := Scans(messages, earlier))
        with self._lock:
            if scans.continued and scans.continued in self._latest:
                self._latest.remove(scans.continued)
            scans.continued = None
            if len(messages) >= _MIN_MESSAGES:
                self._latest.append(scans)
