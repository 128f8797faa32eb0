"""A loaded format."""

from dataclasses import dataclass
from functools import cached_property

from proxy.formats.automaton import Automaton
from proxy.formats.rules import Kind, Marker, Node, Placeholder, Rule, is_tag, walk


@dataclass(frozen=True)
class Enclosure:
    """The markers around reasoning or text, as the grammar spells them. The first is the one written."""

    openers: tuple[str, ...] = ()
    closers: tuple[str, ...] = ()

    @property
    def opener(self) -> str:
        """The opener that is written, if there is any."""
        return self.openers[0] if self.openers else ""


@dataclass(frozen=True, eq=False)
class Format:
    """One grammar file, loaded. docs/formats.md describes the rules and definitions behind the fields.

    Formats never change. They are compared and hashed by identity, which makes them cheap cache keys.
    """

    name: str
    description: str
    """The comment on the file's first line."""
    rules: dict[str, Node]
    """`start` and the rules that it reaches, by name."""
    reasoning: Enclosure
    text: Enclosure
    frames: tuple[str, ...]
    """The markers between the messages of one turn, which the parser drops."""
    quote: str
    """What stands around a string in `QUOTED_ARGUMENTS`."""
    item: str
    """The key of an array's items, in a format whose arguments nest as tags."""
    no_call: str
    """A tool name with which the model says that it calls no tool."""
    code_tool: str
    """The tool that receives `CODE`."""
    stops: tuple[str, ...]
    """The tokens that end a turn, in addition to the model's own."""
    hints: tuple[str, ...]
    """Texts by which detection knows a template that writes no calls, or writes them wrongly."""
    to_user: tuple[str, ...]
    """The parts of a text opener that address a message to the user."""
    encodes_after: tuple[str, ...]
    """The ends of the prompts of models that write a call's arguments as a string of JSON."""

    @cached_property
    def automaton(self) -> Automaton:
        return Automaton(self.rules, self.frames)

    @cached_property
    def marker_texts(self) -> tuple[str, ...]:
        """Every marker of this format but its quote, as the grammar spells it."""
        texts = [node.text for node in self.nodes(Rule("start")) if isinstance(node, Marker)]
        for around in (self.reasoning, self.text):
            texts += [*around.openers, *around.closers]
        return (*texts, *self.frames, *self.stops)

    @cached_property
    def tags(self) -> frozenset[str]:
        """Every marker of this format that looks like markup, and not like prose or punctuation."""
        markers = (*self.marker_texts, self.quote)
        return frozenset(marker.strip() for marker in markers if is_tag(marker))

    @cached_property
    def shared_markers(self) -> frozenset[str]:
        """The markers of calls that also begin something else, and so do not announce a call."""
        others = [t.strip() for t in (*self.reasoning.openers, *self.text.openers, *self.frames)]
        markers = (node.text for node in self.nodes(Rule("start")) if isinstance(node, Marker))
        return frozenset(
            text for text in markers if any(other.startswith(text) for other in others)
        )

    @cached_property
    def addresses_tools(self) -> bool:
        """Whether calls stand inside a message that is addressed to their tool.

        Such a model knows a tool as the namespace `name.*`, and may write any word after the dot.
        """
        return Kind.RECIPIENT in self.kinds(Rule("start")) - self.kinds(Rule("call"))

    @property
    def reasoning_closer(self) -> str:
        """The marker that we write to end reasoning. A format without one may still see `<think>`."""
        return self.reasoning.closers[0] if self.reasoning.closers else "</think>"

    def nodes(self, node: Node) -> list[Node]:
        return list(walk(node, self.rules))

    def contains(self, node: Node, rule: str) -> bool:
        """Whether `node` refers to the rule of that name, directly or through other rules."""
        return any(isinstance(n, Rule) and n.name == rule for n in self.nodes(node))

    def kinds(self, node: Node) -> set[Kind]:
        """The kinds of all slots at or under `node`."""
        return {part.kind for part in self.nodes(node) if isinstance(part, Placeholder)}

    def encodes_arguments(self, prompt_end: str) -> bool:
        return prompt_end.rstrip().endswith(self.encodes_after)

    def opens_reasoning(self, prompt_end: str) -> bool:
        """Whether a prompt leaves the model inside its reasoning block."""
        return prompt_end.rstrip().endswith(tuple(o.strip() for o in self.reasoning.openers))
