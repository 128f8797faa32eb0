"""A grammar's rules as states, each of which knows what may come next and what may be missing.

This is the subset construction, done lazily. A state is the set of branches along which the rules
can continue, and an edge consumes one leaf: a marker, a slot or a call object. For example, with
`call: "<do>" NAME argument* "</do>"`, the state after NAME has one edge for the opener of an
argument and one for `</do>`.

All alternatives are followed at once, so no grammar has conflicts to resolve. A state is built only
when it is first reached, so rules may nest although that makes the number of states infinite.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from proxy.formats.rules import (
    ARGUMENT_LISTS,
    CallObject,
    Choice,
    Kind,
    Marker,
    Node,
    Placeholder,
    Repeat,
    Rule,
    Sequence,
    Space,
    Tolerated,
    is_tag,
)

END_OF_CALL = "end of call"
"""The note on an edge that leaves the rule `call`. Every other note is the name of a repair."""

LABELS = (Kind.ID, Kind.INDEX, Kind.ORDINAL)
"""The slots that may stand before a call's name, and say nothing of its tool."""

_Continuation = tuple[Node | str, ...]
"""The nodes that remain to be matched, in order. A string among them is a note."""
_Leaf = Marker | Placeholder | CallObject
_Branch = tuple[_Leaf | None, _Continuation, frozenset[str]]
"""The next leaf (None at the end of the rules), what follows it, and the notes passed before it."""

_MAY_BE_MISSING = (*ARGUMENT_LISTS, Kind.END_KEY, Kind.INDEX, Kind.ORDINAL, Kind.ID)
"""The slots that a repair may supply when the model has left them out."""
_MAX_PATH_LENGTH = 8
"""The most edges that `State.reachable` follows, and so the most parts that one repair supplies."""
_MAX_SEARCHED_STATES = 300
"""Where the search for a grammar's tags stops, since nested rules have endless states."""


@dataclass(frozen=True)
class Edge:
    """A step over one leaf. `notes` are those that every branch with this leaf passes before it."""

    leaf: _Leaf
    target: "State"
    notes: frozenset[str]


Path = tuple[Edge, ...]


def spell(path: Path) -> str:
    """The text of the markers on a path."""
    return "".join(edge.leaf.text for edge in path if isinstance(edge.leaf, Marker))


class State:
    """One place in a grammar: the branches that are still possible, and the edges that follow from them.

    `accepting` says that the block of calls may end here, and `ends_call` that every branch has
    just left the rule `call`. The branches never change.
    """

    def __init__(self, automaton: "Automaton", branches: list[_Branch]) -> None:
        self._automaton = automaton
        self._branches = branches
        self.accepting = any(leaf is None for leaf, _, _ in branches)
        self.ends_call = all(END_OF_CALL in notes for _, _, notes in branches)

    @cached_property
    def edges(self) -> list[Edge]:
        """One edge for each distinct leaf. The branches that share a leaf continue together."""
        groups: dict[object, list[tuple[_Leaf, _Continuation, frozenset[str]]]] = {}
        for leaf, rest, notes in self._branches:
            if isinstance(leaf, Marker):
                groups.setdefault(leaf.text, []).append((leaf, rest, notes))
            elif leaf is not None:
                key = leaf.kind if isinstance(leaf, Placeholder) else CallObject
                groups.setdefault(key, []).append((leaf, rest, notes))
        edges = []
        for group in groups.values():
            shared = frozenset.intersection(*(notes for _, _, notes in group))
            # A repair that only some branches need is put back at the front of those branches. It
            # is then reported on a later edge, if the text goes on to rule out the others.
            rests = [(*sorted(notes - shared - {END_OF_CALL}), *rest) for _, rest, notes in group]
            edges.append(Edge(group[0][0], self._automaton.state(rests), shared))
        return edges

    @cached_property
    def markers(self) -> dict[str, Edge]:
        """The edges over markers, by their text.

        Once the block may end, a marker that also begins a new block or message is left out, so
        that the parser ends this block there.
        """
        automaton = self._automaton
        found = {edge.leaf.text: edge for edge in self.edges if isinstance(edge.leaf, Marker)}
        if self.accepting and self is not automaton.start:
            beginnings = {*automaton.start.markers, *automaton.frames}
            return {text: edge for text, edge in found.items() if text not in beginnings}
        return found

    @cached_property
    def slots(self) -> dict[Kind, Edge]:
        return {edge.leaf.kind: edge for edge in self.edges if isinstance(edge.leaf, Placeholder)}

    @cached_property
    def object(self) -> Edge | None:
        return next((edge for edge in self.edges if isinstance(edge.leaf, CallObject)), None)

    @property
    def expects_name(self) -> bool:
        """Whether the tool's name can come next, on its own or inside a call object."""
        return self.object is not None or Kind.NAME in self.slots or Kind.RECIPIENT in self.slots

    @cached_property
    def expects_argument(self) -> bool:
        """Whether a marker here begins an argument that is written as tags."""
        return any(Kind.KEY in edge.target.slots for edge in self.markers.values())

    @cached_property
    def repairs(self) -> dict[str, Path]:
        """For each tag that fits only after missing parts: the shortest path up to and over that tag.

        If a model writes `</call>` where `</arguments></call>` is due, the path has both edges.
        """
        found: dict[str, Path] = {}
        for path, state in self.reachable(_MAY_BE_MISSING):
            for text, edge in state.markers.items():
                if text not in self.markers and is_tag(text):
                    found.setdefault(text, (*path, edge))
        return found

    @cached_property
    def ending(self) -> Path | None:
        """The shortest run of missing parts after which the block is complete."""
        return next((p for p, state in self.reachable(_MAY_BE_MISSING) if state.accepting), None)

    @cached_property
    def leads_to_name(self) -> bool:
        return any(state.expects_name for _, state in self.reachable(LABELS))

    def reachable(self, kinds: tuple[Kind, ...] = ()) -> Iterator[tuple[Path, "State"]]:
        """This state and those behind markers and the given slots, with their paths, nearest first."""
        queue: deque[tuple[Path, State]] = deque([((), self)])
        seen = {self}
        while queue:
            path, state = queue.popleft()
            yield path, state
            slots = [edge for kind, edge in state.slots.items() if kind in kinds]
            for edge in [*state.markers.values(), *slots]:
                if edge.target not in seen and len(path) < _MAX_PATH_LENGTH:
                    seen.add(edge.target)
                    queue.append(((*path, edge), edge.target))


class Automaton:
    """The states of one format, each of which is created when it is first reached.

    `_states` holds one state for each set of continuations, so a loop in the rules leads back to a
    known state. For the same reason `_loops` keeps one `x*` node for each `x+`, since nodes are
    compared by identity.
    """

    def __init__(self, rules: dict[str, Node], frames: tuple[str, ...]) -> None:
        self._rules = rules
        self._states: dict[frozenset[_Continuation], State] = {}
        self._loops: dict[Repeat, Repeat] = {}
        self.frames = frozenset(frame.strip() for frame in frames)
        self.start = self.state([(Rule("start"),)])

    def state(self, rests: list[_Continuation]) -> State:
        key = frozenset(rests)
        if key not in self._states:
            branches = (branch for rest in rests for branch in self._expand(rest, frozenset()))
            self._states[key] = State(self, list(dict.fromkeys(branches)))
        return self._states[key]

    @cached_property
    def openers(self) -> frozenset[str]:
        """The tags that stand before a call's name."""
        return frozenset(
            text
            for _, state in self.start.reachable((*LABELS, Kind.RECIPIENT))
            for text, edge in state.markers.items()
            if is_tag(text) and edge.target.leads_to_name and not edge.target.accepting
            if state is self.start or not state.accepting
        )

    @cached_property
    def closers(self) -> frozenset[str]:
        """The tags after which only other markers are needed to end the block."""
        found = (
            text
            for text, edge in self._tag_edges
            if any(after.accepting for _, after in edge.target.reachable((Kind.END_KEY,)))
        )
        return frozenset(found) - self.openers

    @cached_property
    def outer_openers(self) -> frozenset[str]:
        """The tags that begin a block."""
        return self.openers & self.start.markers.keys()

    @cached_property
    def outer_closers(self) -> frozenset[str]:
        """The tags that end a block."""
        return self.closers & {text for text, edge in self._tag_edges if edge.target.accepting}

    @cached_property
    def _tag_edges(self) -> list[tuple[str, Edge]]:
        """Each edge over a tag, in the states that are nearest to the start."""
        states = [self.start]
        for state in states:
            for edge in state.edges:
                if edge.target not in states and len(states) < _MAX_SEARCHED_STATES:
                    states.append(edge.target)
        return [step for state in states for step in state.markers.items() if is_tag(step[0])]

    def _expand(self, rest: _Continuation, notes: frozenset[str]) -> Iterator[_Branch]:
        """The branches of `rest`. It is unfolded until each alternative begins with a leaf."""
        if not rest:
            yield None, (), notes
            return
        head, tail = rest[0], rest[1:]
        match head:
            case str():
                yield from self._expand(tail, notes | {head})
            case Space():
                yield from self._expand(tail, notes)
            case Sequence(items):
                yield from self._expand((*items, *tail), notes)
            case Choice(options):
                for option in options:
                    yield from self._expand((option, *tail), notes)
            case Repeat(item, least):
                loop = self._loops.setdefault(head, Repeat(item, 0)) if least else head
                yield from self._expand((item, loop, *tail), notes)
                if not least:
                    yield from self._expand(tail, notes)
            case Tolerated(item, repair):
                yield from self._expand((item, repair, *tail), notes)
            case Rule(name):
                leaving = (END_OF_CALL,) if name == "call" else ()
                yield from self._expand((self._rules[name], *leaving, *tail), notes)
            case _:
                yield head, tail, notes
