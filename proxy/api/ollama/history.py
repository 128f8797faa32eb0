"""Ollama's `messages`, as a history. Prompt building pairs the results with their calls."""

from typing import Any

from proxy.api.common.fields import Objects, past_arguments, placeholder, text_of
from proxy.api.common.reminders import fold_reminders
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
NO_IMAGES = "holds an image: image input is not supported, only text"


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

    def result(self, ids: set[str], where: str, skips: Skips) -> Message:
        """`ids` are those of the calls before it, among which "" stands for a call without one.

        Some clients keep a result's id and drop its call's. That id can then pair nothing.
        """
        texts = [text_of(self.content, f"{where}.content", skips=skips)]
        if self.images:
            skips.input(f"{where}.images", "image")
            texts.append(placeholder("image"))
        id = "" if "" in ids and self.tool_call_id not in ids else self.tool_call_id or ""
        name = self.tool_name or self.name or ""
        return Message("tool", "\n".join(filter(None, texts)), call_id=id, name=name)

    def said(self, role: Role, where: str) -> Message:
        if self.images:
            refuse(f"{where}.images", NO_IMAGES)
        content = text_of(self.content, f"{where}.content")
        if role != "assistant":
            return Message(role, content)
        calls = tuple(call.translated() for call in self.tool_calls or ())
        return Message(role, content, self.thinking or "", calls)


def read_history(sent: list[OllamaMessage], skips: Skips) -> tuple[Message, ...]:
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
            messages.append(message.result(call_ids, where, skips))
        else:
            messages.append(message.said(role, where))
            call_ids = {call.id for call in messages[-1].calls}
    if not messages:
        refuse("messages[0].role", f"must be one of {', '.join(_ROLES)}")
    return fold_reminders(messages)
