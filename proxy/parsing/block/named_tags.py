"""Calls written as plain XML, `<tool><key>value</key></tool>`, which models of any family drift into."""

from proxy.core.events import ToolCall
from proxy.parsing.block.calls import OpenCall
from proxy.parsing.block.names import NAME, Toolbox
from proxy.parsing.block.spellings import spellings, without_ending
from proxy.parsing.source import SPACE, Reading, Source, Unreadable, markers


def read_named_tags(source: Source, toolbox: Toolbox) -> Reading[list[tuple[OpenCall, ToolCall]]]:
    """The calls that make up the rest of the turn, with only declared tools and keys; or none.

    Each comes with the event that it closed as. Nothing but the names says that this is a call, so
    nothing is repaired.
    """
    calls = []
    try:
        while (yield from source.run(SPACE)):
            start = source.position
            call = yield from _read_call(source, toolbox)
            calls.append((call, call.close(start, source.position)))
    except Unreadable:
        return []
    return calls if source.ended == "stop" else []


def _read_call(source: Source, toolbox: Toolbox) -> Reading[OpenCall]:
    if (yield from source.peek()) != "<":
        raise Unreadable
    source.at += 1
    name = yield from source.take(NAME)
    if name not in toolbox.by_name or (yield from source.peek()) != ">":
        raise Unreadable
    source.at += 1
    call, closer = OpenCall(name, toolbox, source), f"</{name}>"
    tags = markers([closer], (f"<{key}>" for key in call.schema.keys))
    while True:
        yield from source.run(SPACE)
        tag = yield from source.match(tags)
        source.skip(tag)
        if tag == closer and call.may_end_early:
            return call
        if tag in ("", closer):
            raise Unreadable
        start, end_tag = source.position, f"</{tag[1:]}"
        if not (yield from source.find(markers([end_tag]))):
            raise Unreadable
        text = source.slice(start, source.position)
        source.skip(end_tag)
        call.open_value(tag[1:-1])
        call.write_untyped(_unframed(text))
        call.close_value()


def _unframed(text: str) -> str:
    """A value on lines of its own, without the newline before it and the one after it."""
    if text.startswith("\r\n") and text.endswith("\n"):
        return without_ending(text[2:], spellings("\n"))
    return text[1:-1] if text[:1] == text[-1:] == "\n" else text
