"""Ollama's `messages`, as a history. Prompt building pairs the results with their calls."""

from typing import Any

from proxy.api.common.attachments import Attachments
from proxy.api.common.fields import Objects, past_arguments
from proxy.api.common.parts import Attachment
from proxy.api.common.skips import Skips
from proxy.api.http.bodies import LenientModel, refuse
from proxy.core.request import Message, PastCall, Role

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}


class OllamaFunction(LenientModel):
    name: str
    arguments: Any = None


class OllamaCall(LenientModel):
    id: str | None = None
    function: OllamaFunction

    def translated(self) -> PastCall:
        return PastCall(self.id or "", self.function.name, past_arguments(self.function.arguments))


class OllamaMessage(LenientModel):
    role: str
    content: str | Objects | None = None
    thinking: str | None = None
    images: list[Any] | None = None
    tool_calls: list[OllamaCall] | None = None
    tool_call_id: str | None = None
    tool_name: str | None = None
    name: str | None = None  # clients that are older than `tool_name` send this

    def result(self, ids: set[str], where: str, attachments: Attachments) -> Message:
        """`ids` are those of the calls before it, among which "" stands for a call without one.

        Some clients keep a result's id and drop its call's. That id can then pair nothing.
        """
        text = attachments.text_of(self.content, f"{where}.content", "tool")
        images = attach(self.images, f"{where}.images", "tool", attachments)
        content = attachments.joined(filter(None, (text, *images)))
        id = "" if "" in ids and self.tool_call_id not in ids else self.tool_call_id or ""
        name = self.tool_name or self.name or ""
        return Message("tool", content, call_id=id, name=name)

    def said(self, role: Role, where: str, attachments: Attachments) -> Message:
        images = attach(self.images, f"{where}.images", role, attachments)
        text = attachments.text_of(self.content, f"{where}.content", role)
        content = attachments.joined(filter(None, (*images, text)))
        if role != "assistant":
            return Message(role, content)
        calls = tuple(call.translated() for call in self.tool_calls or ())
        return Message(role, content, self.thinking or "", calls)


def attach(
    images: list[Any] | None, where: str, sender: Role, attachments: Attachments
) -> list[str]:
    """The text that stands for each image in a field named `images`."""
    return [
        attachments.add(Attachment.image(f"{where}[{index}]", image), sender)
        for index, image in enumerate(images or ())
    ]


def read_history(
    sent: list[OllamaMessage], skips: Skips, attachments: Attachments
) -> tuple[Message, ...]:
    """Ollama takes any role, and leaves it to the template. One that we lack is reported."""
    messages: list[Message] = []
    call_ids: set[str] = set()
    for index, message in enumerate(sent):
        where, role = f"messages[{index}]", _ROLES.get(message.role.lower())
        if role is None:
            skips.input(f"{where}.role", message.role)
            continue
        for name in ("thinking", "tool_calls"):
            if role != "assistant" and getattr(message, name):
                skips.field(f"{where}.{name}", "only the assistant's messages can have it")
        if role == "tool":
            messages.append(message.result(call_ids, where, attachments))
        else:
            messages.append(message.said(role, where, attachments))
            call_ids = {call.id for call in messages[-1].calls}
    if not messages:
        refuse("messages[0].role", f"must be one of {', '.join(_ROLES)}")
    return attachments.resolve(messages)
