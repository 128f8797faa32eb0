"""A client's history, rearranged into one that the template accepts.

An assistant message with neither text nor calls is dropped, and no other text is lost. Messages
keep their order, except that results are sorted into the order of their calls.
"""

import json
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from proxy.core.request import Message, PastCall, leading_system
from proxy.core.tools import Tool
from proxy.formats import Format
from proxy.formats.writing import short_id, write_calls, write_id
from proxy.prompt.render.images import IMAGE_TAG
from proxy.prompt.template.quirks import Quirks

_RESULT_NAME = "tool result"
"""The temporary `name` of a user message that holds a tool's result. No template sees it."""

_NO_RESULT = Message("tool", "[This call has returned no result.]")
_USER_FILLER = "Continue."
_ASSISTANT_FILLER = "OK."
"""The two fillers are inserted where a template insists on a message of that role."""
_AFTER_RESULTS = (
    "If that is all you need, do not call a tool again. "
    "Give me the answer in plain text, without JSON or tags."
)
"""If it is only asked for an answer, a small reasoning model mostly repeats its call instead."""
_AFTER_IMAGES = "Go on with my request, using what you see in the image."
"""Unless it is pointed to the image, a small vision model replies to the instruction itself."""


def split_reasoning(message: Message, format: Format) -> Message:
    """Move a reasoning block that a client sends back inside the content to its own field."""
    content = message.content.lstrip()
    if message.role != "assistant" or message.reasoning:
        return message
    for opener in format.reasoning.openers:
        for closer in format.reasoning.closers:
            if content.startswith(opener) and closer in content:
                reasoning, _, answer = content.removeprefix(opener).partition(closer)
                return replace(message, reasoning=reasoning.strip(), content=answer.lstrip("\n"))
    return message


def system_text(messages: Sequence[Message]) -> str:
    """The system messages at the start, as the one text that a template gets."""
    return _joined(*(message.content for message in messages[: leading_system(messages)]))


def add_paragraph(messages: list[Message], text: str) -> None:
    """Appends the server's own words to the last message, so that the prefix before them stays cached.

    After an assistant message they become a new user message.
    """
    if messages and messages[-1].role != "assistant":
        messages[-1] = replace(messages[-1], content=f"{messages[-1].content}\n\n{text}")
    else:
        messages.append(Message("user", text))


def escape_reasoning_closers(text: str, format: Format) -> str:
    r"""`text` with each reasoning closer escaped, so that it can be inserted into reasoning.

    For example, `</think>` becomes `\u003c/think>`.
    """
    for closer in (closer.strip() for closer in format.reasoning.closers):
        text = text.replace(closer, f"\\u{ord(closer[0]):04x}{closer[1:]}")
    return text


def arrange(
    messages: tuple[Message, ...], tools: tuple[Tool, ...], format: Format, quirks: Quirks
) -> list[Message]:
    """The messages to give to a template with these quirks."""
    turns = _pair_results([m for m in messages if m.role != "assistant" or m.content or m.calls])
    if not quirks.system_after_result:
        turns = _with_system_in_results(turns)
    turns = _with_ids(turns, format, quirks)
    if quirks.native_calls and not quirks.parallel_calls:
        turns = _one_call_each(turns)
    turns = [new for turn in turns for new in _as_supported(turn, format, quirks)]
    if quirks.reasoning == "content":
        turns = [_with_inline_reasoning(turn, format) for turn in turns]
    system = system_text(turns)
    if tools and quirks.tools == "prompt":
        listing = _tool_prompt(tools, format)
        system = _joined(listing, system) if quirks.tools_first else _joined(system, listing)
    turns = _with_supported_roles(turns[leading_system(turns) :], system, quirks)
    turns = [_with_result_instruction(turn) for turn in _alternate(turns, quirks)]
    if (system or (tools and quirks.tools == "system-field")) and quirks.system:
        turns.insert(0, Message("system", system))
    return turns


def _tool_prompt(tools: tuple[Tool, ...], format: Format) -> str:
    """Our own system text that lists the tools, for a template that never shows them."""
    listed = [{"type": "function", "function": tool.definition} for tool in tools]
    return (
        "You have access to the following tools:\n"
        f"<tools>{json.dumps(listed, ensure_ascii=False)}</tools>\n\n"
        "When a tool can help with the request, call it by replying in this format:\n"
        f"{_example(format)}\n"
        "If no tool is needed, or once a tool has given its result, answer the user in plain text."
    )


@cache
def _example(format: Format) -> str:
    return write_calls(format, [("tool_name", {"parameter": "value"})]).strip()


def _result_as_text(result: Message) -> Message:
    # The result is introduced in words. A small model that sees it in tags answers with a tag,
    # which is mostly the same call again.
    call = f"The call to {result.name}" if result.name else "A tool call"
    return Message("user", f"{call} is done and returned:\n{result.content}", name=_RESULT_NAME)


def _pair_results(messages: list[Message]) -> list[Message]:
    """Results in the order of their calls, each with its tool's name.

    Most templates print no ids, so only a result's place says whose it is. A call without a result
    therefore gets a stand-in, if a later call of its message has one. A result that matches no call
    of the message before it becomes a user message.
    """
    turns: list[Message] = []
    names: dict[str, str] = {}

    def unpaired(result: Message) -> Message:
        return _result_as_text(replace(result, name=result.name or names.get(result.call_id, "")))

    at = 0
    while at < len(messages):
        turn = messages[at]
        turns.append(unpaired(turn) if turn.role == "tool" else turn)
        at += 1
        if not turn.calls:
            continue
        results = []
        while at < len(messages) and messages[at].role == "tool":
            results.append(messages[at])
            at += 1
        paired = _pairs(turn.calls, results)
        for index, call in enumerate(turn.calls[: max(paired, default=-1) + 1]):
            result = results[paired[index]] if index in paired else _NO_RESULT
            turns.append(_as_result_of(result, call.id, call.name))
        used = set(paired.values())
        turns += (unpaired(result) for index, result in enumerate(results) if index not in used)
        names.update((call.id, call.name) for call in turn.calls if call.id)
    return turns


def _as_result_of(result: Message, id: str, name: str) -> Message:
    return Message("tool", result.content, call_id=id, name=name, images=result.images)


def _pairs(calls: tuple[PastCall, ...], results: list[Message]) -> dict[int, int]:
    """For the index of each call that has a result, the index of that result.

    Ids are matched first. A result without one answers the first open call of the tool that it
    names. Those that name none of the called tools answer the remaining calls in order.
    """
    if all(call.id for call in calls) and [c.id for c in calls] == [r.call_id for r in results]:
        return {index: index for index in range(len(calls))}
    names = {call.name for call in calls}
    waiting: defaultdict[tuple[str, str], deque[int]] = defaultdict(deque)
    for index, result in enumerate(results):
        name = result.name if result.name in names and not result.call_id else ""
        waiting[result.call_id, name].append(index)
    by_id = [(index, (call.id, "")) for index, call in enumerate(calls) if call.id]
    by_name = [(index, ("", call.name)) for index, call in enumerate(calls)]
    by_order = [(index, ("", "")) for index in range(len(calls))]
    paired: dict[int, int] = {}
    for index, key in (*by_id, *by_name, *by_order):
        if index not in paired and waiting[key]:
            paired[index] = waiting[key].popleft()
    return paired


def _with_system_in_results(turns: list[Message]) -> list[Message]:
    """A system message that follows a result is added to it, in tags that set it apart.

    As a user message it would start a new task, and the template would drop the reasoning so far.
    """
    result: list[Message] = []
    for turn in turns:
        if turn.role != "system" or not result or result[-1].role != "tool":
            result.append(turn)
        elif turn.content:
            add_paragraph(result, f"<system-reminder>\n{turn.content}\n</system-reminder>")
    return result


def _with_ids(turns: list[Message], format: Format, quirks: Quirks) -> list[Message]:
    """Gives calls and results ids of the shape that the model expects.

    An id depends only on the messages up to its own, so a growing history keeps its cached prefix.
    `unanswered` pairs the call as it was sent with our id, for each call of the last assistant message.
    """
    result: list[Message] = []
    unanswered: list[tuple[PastCall, str]] = []
    count = 0
    for turn in turns:
        if turn.calls:
            calls, unanswered = [], []
            for call in turn.calls:
                taken = any(call.id == old.id for old, _ in unanswered)
                fits = not quirks.short_ids or (len(call.id) == 9 and call.id.isalnum())
                plain = call.id if call.id and fits and not taken else short_id(f"{call.id}{count}")
                id = write_id(format, call.name, count) or plain
                calls.append(call if id == call.id else PastCall(id, call.name, call.arguments))
                unanswered.append((call, calls[-1].id))
                count += 1
            turn = turn if tuple(calls) == turn.calls else replace(turn, calls=tuple(calls))
        elif turn.role == "tool":
            pair = next(p for p in unanswered if (p[0].id, p[0].name) == (turn.call_id, turn.name))
            unanswered.remove(pair)
            turn = turn if pair[1] == turn.call_id else _as_result_of(turn, pair[1], turn.name)
        result.append(turn)
    return result


def _one_call_each(turns: list[Message]) -> list[Message]:
    """Splits a message with several calls into one message for each, followed by that call's result."""
    result: list[Message] = []
    for at, turn in enumerate(turns):
        if turn.role != "tool" and not turn.calls:
            result.append(turn)
        for index, call in enumerate(turn.calls):
            result.append(replace(turn if index == 0 else Message("assistant"), calls=(call,)))
            answers = turns[at + 1 : at + 1 + len(turn.calls)]
            end = next((i for i, a in enumerate(answers) if a.role != "tool"), len(answers))
            result += [answer for answer in answers[:end] if answer.call_id == call.id]
    return result


def _as_supported(turn: Message, format: Format, quirks: Quirks) -> list[Message]:
    """A result, or a message with calls, in a form that the template shows. See `TextWithCalls`."""
    if turn.role == "tool" and not quirks.native_results:
        return [_result_as_text(turn)]
    if not turn.calls:
        return [turn]
    style = quirks.text_with_calls if turn.content.strip() else "content"
    if style == "written" or not quirks.native_calls:
        written = write_calls(format, [(call.name, call.arguments) for call in turn.calls])
        return [replace(turn, content=turn.content + written, calls=())]
    if style in ("apart", "bridged"):
        bridge = [Message("user", _USER_FILLER)] if style == "bridged" else []
        return [replace(turn, calls=()), *bridge, Message("assistant", calls=turn.calls)]
    if style == "reasoning":
        return [replace(turn, content="", reasoning=_joined(turn.reasoning, turn.content))]
    return [turn]


def _with_inline_reasoning(turn: Message, format: Format) -> Message:
    if not turn.reasoning:
        return turn
    opener, closer = format.reasoning.openers[0], format.reasoning.closers[0]
    content = f"{opener}\n{turn.reasoning.strip()}\n{closer}\n{turn.content}"
    return replace(turn, content=content, reasoning="")


def _with_supported_roles(turns: list[Message], system: str, quirks: Quirks) -> list[Message]:
    """System text becomes user text where it must, and the user speaks first if that is required."""
    if not quirks.late_system:
        turns = [replace(t, role="user") if t.role == "system" else t for t in turns]
    if system and not quirks.system:
        turns = [Message("user", system), *turns]
    if not turns or (turns[0].role != "user" and not quirks.opens_without_user):
        turns = [Message("user", _USER_FILLER), *turns]
    return turns


def _with_result_instruction(turn: Message) -> Message:
    """A user message that holds results ends with what to do next, and loses its temporary name."""
    if turn.name == _RESULT_NAME and turn.role == "user":
        instruction = _AFTER_IMAGES if IMAGE_TAG in turn.content else _AFTER_RESULTS
        return replace(turn, content=_joined(turn.content, instruction), name="")
    return turn


def _alternate(turns: list[Message], quirks: Quirks) -> list[Message]:
    """Merges neighbouring messages of one role, and adds fillers, where the template needs that."""
    runs: list[list[Message]] = []
    for index, turn in enumerate(turns):
        last = runs[-1][-1] if runs else None
        if last and last.role == turn.role != "tool" and not last.calls:
            must_merge = last.name == turn.name == _RESULT_NAME or (
                index == 1 and not quirks.system
            )
            # A template that keeps results inside the model's turn does not open that turn twice.
            must_merge |= turn.role == "assistant" and quirks.text_with_calls == "spliced"
            if must_merge or not quirks.repeated_roles:
                runs[-1].append(turn)
                continue
        if last and last.role == "tool" and turn.role == "user" and not quirks.user_after_result:
            runs.append([Message("assistant", _ASSISTANT_FILLER)])
        runs.append([turn])
    return [run[0] if len(run) == 1 else _merged(run) for run in runs]


def _merged(turns: list[Message]) -> Message:
    content = _joined(*(turn.content for turn in turns))
    return replace(turns[-1], content=content, reasoning=_joined(*(t.reasoning for t in turns)))


def _joined(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)
