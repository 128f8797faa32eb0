"""A loaded format."""

from dataclasses import dataclass
from functools import cached_property

from proxy.formats.automaton import Automaton
from proxy.formats.rules import Kind, Marker, Node, Rule, Slot, is_tag, walk


@dataclass(frozen=True)
class Span:
    """The markers around reasoning or text, as the grammar spells them. The first is the usual."""

    openers: tuple[str, ...] = ()
    closers: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    description: str
    rules: dict[str, Node]
    reasoning: Span
    text: Span
    frames: tuple[str, ...]
    quote: str
    item: str
    no_call: str
    code_tool: str
    stops: tuple[str, ...]
    hints: tuple[str, ...]
    to_user: tuple[str, ...]

    @cached_property
    def automaton(self) -> Automaton:
        return Automaton(self.rules, self.frames)

    @cached_property
    def tags(self) -> frozenset[str]:
        """Every marker of this format that is markup."""
        markers = [node.text for node in self.nodes(Rule("start")) if isinstance(node, Marker)]
        for span in (self.reasoning, self.text):
            markers += [*span.openers, *span.closers]
        markers += [*self.frames, *self.stops, self.quote]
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
        """Whether calls stand in a message to their tool, which the model then knows as `name.*`."""
        return Kind.RECIPIENT in self.kinds(Rule("start")) - self.kinds(Rule("call"))

    @property
    def reasoning_closer(self) -> str:
        """The marker that is written to end reasoning. A model without one may still use `<think>`."""
        return self.reasoning.closers[0] if self.reasoning.closers else "</think>"

    def nodes(self, node: Node) -> list[Node]:
        return list(walk(node, self.rules))

    def contains(self, node: Node, rule: str) -> bool:
        return any(isinstance(n, Rule) and n.name == rule for n in self.nodes(node))

    def kinds(self, node: Node) -> set[Kind]:
        return {part.kind for part in self.nodes(node) if isinstance(part, Slot)}

    def opens_reasoning(self, prompt_end: str) -> bool:
        """Whether a prompt leaves the model inside its reasoning block."""
        return prompt_end.rstrip().endswith(tuple(o.strip() for o in self.reasoning.openers))
