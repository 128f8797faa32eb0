"""What a rendered prompt holds, and how many tokens each part of it takes."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from proxy.core.request import Message, Request
from proxy.core.tools import Tool
from proxy.prompt.render.tool_index import is_index, split_definitions

_ROLES = {"system": "system text", "user": "user messages", "assistant": "earlier answers"}
_DEFINITIONS = "definitions on demand"


@dataclass(frozen=True)
class Share:
    """One kind of content in a prompt. `parts` divides it by tool or source, with the largest first."""

    name: str
    tokens: int
    parts: list[tuple[str, int]] = field(default_factory=list)


@dataclass(frozen=True)
class ImageSummary:
    """An image in a prompt, without its file. `label` stands for it in the prompt's text."""

    label: str
    width: int
    height: int
    tokens: int
    source: str
    """Where it came from, such as "result of browse"."""
    thumbnail: bytes


@dataclass(frozen=True)
class Contents:
    """The messages and tools that the template was given, which may not be those of the request.

    Under a tool budget, the tools are stubs, and the messages hold an index and some definitions.
    `tools` is JSON, which takes far less memory than tools with their schemas. For the same reason
    the messages have no images, and `images` sums those up.
    """

    messages: tuple[Message, ...]
    tools: str
    notes: tuple[str, ...]
    """What the server has added to the last message in this turn."""
    images: tuple[ImageSummary, ...]

    @staticmethod
    def of(rendered: Request, notes: tuple[str, ...]) -> "Contents":
        listed = [tool.definition for tool in rendered.tools if not tool.deferred]
        messages = tuple(replace(m, images=()) if m.images else m for m in rendered.messages)
        images = tuple(_summaries(rendered.messages))
        return Contents(messages, json.dumps(listed, ensure_ascii=False), notes, images)

    def shares(
        self,
        prompt: str,
        asides: Iterable[str],
        count: Callable[[str], int],
        count_tools: Callable[[tuple[Tool, ...]], int],
    ) -> list[Share]:
        """Each share but the template's own markup. `asides` were put into the turn itself.

        The tools are counted as the template writes them, and all else as the text that it was given.
        """
        texts: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(
            lambda: defaultdict(list)
        )
        notes = (("notes of the server", "", aside) for aside in (*self.notes, *asides))
        for share, tool, text in (*self._texts(prompt), *notes):
            rest, definitions = split_definitions(text)
            if rest.strip():
                texts[share][tool].append(rest.strip())
            for name, definition in definitions:
                texts[_DEFINITIONS][name].append(definition)
        tools = tuple(Tool(**definition) for definition in json.loads(self.tools))
        shares = [_tools_share(tools, count_tools(tools), count)] if tools else []
        for share, by_tool in texts.items():
            sizes = {tool: count("\n".join(each)) for tool, each in by_tool.items()}
            shares.append(Share(share, sum(sizes.values()), _largest_first(sizes)))
        return [*shares, _images_share(self.images)] if self.images else shares

    def _texts(self, prompt: str) -> Iterator[tuple[str, str, str]]:
        """Each text with its share and its tool. Most templates leave out some of the reasoning."""
        called = _called(self.messages)
        for message in self.messages:
            content = message.content
            for note in self.notes if message is self.messages[-1] else ():
                content = content.replace(note, "", 1)
            if message.role == "tool":
                yield "tool results", called.get(message.call_id, message.name), content
            else:
                share = "index of tools" if is_index(message) else _ROLES[message.role]
                yield share, "", content
            if message.reasoning.strip() in prompt:
                yield "earlier reasoning", "", message.reasoning
            for call in message.calls:
                arguments = json.dumps(call.arguments, ensure_ascii=False)
                yield "earlier calls", call.name, f"{call.name} {arguments}"


def _called(messages: Iterable[Message]) -> dict[str, str]:
    """The tool's name for each call's id."""
    return {call.id: call.name for message in messages for call in message.calls}


def _summaries(messages: tuple[Message, ...]) -> Iterator[ImageSummary]:
    called = _called(messages)
    for message in messages:
        for _, image in message.images:
            tool = called.get(message.call_id, message.name) or "a tool"
            source = f"result of {tool}" if message.role == "tool" else "user message"
            yield ImageSummary(
                image.label, image.width, image.height, len(image.tokens), source, image.thumbnail
            )


def _images_share(images: tuple[ImageSummary, ...]) -> Share:
    sizes: Counter[str] = Counter()
    for image in images:
        sizes[image.source] += image.tokens
    return Share("images", sizes.total(), _largest_first(sizes))


def _tools_share(tools: tuple[Tool, ...], total: int, count: Callable[[str], int]) -> Share:
    """Each tool counts as its JSON, or in proportion if the template writes less than that."""
    sizes = {tool.name: count(json.dumps(tool.definition, ensure_ascii=False)) for tool in tools}
    scale = min(total / sum(sizes.values()), 1)
    sizes = {name: int(size * scale) for name, size in sizes.items()}
    rest = [("the template's own words", total - sum(sizes.values()))] if scale == 1 else []
    return Share("list of tools", total, _largest_first(sizes) + rest)


def _largest_first(sizes: dict[str, int]) -> list[tuple[str, int]]:
    return sorted(((name, size) for name, size in sizes.items() if name), key=lambda each: -each[1])
