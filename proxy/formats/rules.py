r"""The nodes of a grammar's rules. The parser, the constraint and the writer all walk these.

For example, `call: "<do>\n" NAME argument*` is a `Sequence` of `Marker("<do>")`, `Space("\n")`,
`Placeholder(Kind.NAME)` and a `Repeat` of `Rule("argument")`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto


class Kind(Enum):
    """The terminals that a grammar may `%declare`. docs/formats.md says what each reads."""

    NAME = auto()
    RECIPIENT = auto()
    ID = auto()
    INDEX = auto()
    ORDINAL = auto()
    KEY = auto()
    END_KEY = auto()
    TYPE = auto()
    RAW_VALUE = auto()
    STRING_VALUE = auto()
    JSON_VALUE = auto()
    ARGUMENTS = auto()
    PYTHON_ARGUMENTS = auto()
    QUOTED_ARGUMENTS = auto()
    CODE = auto()
    REASONING = auto()
    TEXT = auto()


VALUES = (Kind.RAW_VALUE, Kind.STRING_VALUE, Kind.JSON_VALUE)
ARGUMENT_LISTS = (Kind.ARGUMENTS, Kind.PYTHON_ARGUMENTS, Kind.QUOTED_ARGUMENTS)


@dataclass(frozen=True, eq=False)
class Marker:
    """Literal text, without whitespace at its ends."""

    text: str


@dataclass(frozen=True, eq=False)
class Space:
    """The whitespace that is written at this place. The parser accepts any whitespace there."""

    text: str


@dataclass(frozen=True, eq=False)
class Placeholder:
    """A slot: a declared terminal, which the model fills with a name, a key, a value or the like.

    Beside a raw value, `before` and `after` are the whitespace that belongs to the markers around
    it and not to the value.
    """

    kind: Kind
    before: str = ""
    after: str = ""


@dataclass(frozen=True)
class Member:
    """One member of a `CallObject`. A `key` of None means that the tool's name is the key."""

    key: str | None
    value: Kind | str
    optional: bool = False


@dataclass(frozen=True, eq=False)
class CallObject:
    """A call written as one JSON object: the rule named `object`."""

    members: tuple[Member, ...]

    def key_of(self, kind: Kind) -> str | None:
        return next((member.key for member in self.members if member.value is kind), None)


@dataclass(frozen=True, eq=False)
class Rule:
    """A reference to the rule of this name in `Format.rules`."""

    name: str


@dataclass(frozen=True, eq=False)
class Sequence:
    items: "tuple[Node, ...]"


@dataclass(frozen=True, eq=False)
class Choice:
    """Alternatives. The first one that fits is the one that is written."""

    options: "tuple[Node, ...]"


@dataclass(frozen=True, eq=False)
class Repeat:
    """`item*` if `least` is 0, and `item+` if it is 1."""

    item: "Node"
    least: int


@dataclass(frozen=True, eq=False)
class Tolerated:
    """An alternative with `-> alias`. It is parsed and reported as that repair, but never written."""

    item: "Node"
    repair: str


Node = Marker | Space | Placeholder | CallObject | Rule | Sequence | Choice | Repeat | Tolerated

_SYMBOL = r"(?:[^\x00-\x7f\w\s]|[@#$%~^]{2})"
_TAG = re.compile(
    rf"<[^\s<>]{{2}}|<\w>|\[/?[A-Za-z_]{{3}}|{_SYMBOL}/?\w|[A-Za-z]{{2}}{_SYMBOL}"
    r"|^(?:[\[({:!*+=|&-]{2,}|\{%) ?/?[A-Za-z]"
)


def is_tag(marker: str) -> bool:
    """Whether a marker is markup, such as `<call>`, `[call]` or `@@call`, and not prose."""
    return _TAG.search(marker) is not None


def is_control(marker: str) -> bool:
    """Whether a marker has a bar, as in `<|end|>`. Control tokens do, and tags in documents do not."""
    return is_tag(marker) and ("|" in marker or "\uff5c" in marker)


def walk(node: Node, rules: dict[str, Node], seen: set[str] | None = None) -> Iterator[Node]:
    """Every node at or under `node`, entering each rule once."""
    seen = set() if seen is None else seen
    yield node
    children: tuple[Node, ...] = ()
    match node:
        case Sequence(items) | Choice(items):
            children = items
        case Repeat(item) | Tolerated(item):
            children = (item,)
        case Rule(name) if name not in seen:
            seen.add(name)
            children = (rules[name],)
    for child in children:
        yield from walk(child, rules, seen)
