"""The Responses API: from its input items to our messages."""

import json
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from proxy.api.common.attachments import Attachments
from proxy.api.common.fields import Effort, Objects, Skips, past_arguments
from proxy.api.common.toolset import MAX_TOOLS, ToolList, Toolset, qualified
from proxy.api.http.bodies import LenientModel, refuse, validated
from proxy.api.responses.client_tools import CLIENT_TOOLS, call_arguments, shell_output
from proxy.api.responses.compacted import Compacted
from proxy.core.request import Message, PastCall


class _Reference(LenientModel):
    type: str
    name: str | None = None
    namespace: str | None = None


class _Entry(LenientModel):
    definition: dict[str, Any] | None = None
    reference: _Reference | None = None


class ToolUpdate(LenientModel):
    add: Annotated[list[_Entry], Field(max_length=MAX_TOOLS)] | None = None
    remove: Annotated[list[_Reference], Field(max_length=MAX_TOOLS)] | None = None
    replace: Annotated[list[_Entry], Field(max_length=MAX_TOOLS)] | None = None


def update_tools(update: ToolUpdate, where: str, toolset: Toolset, skips: Skips) -> str:
    """Carry out the update, and return what to tell the model of it."""

    def names(references: list[_Reference]) -> list[str]:
        found = [(each, _names(each, toolset)) for each in references]
        for reference in (each for each, known in found if not known):
            skips.tool(where, reference.name if reference.type == "function" else reference.type)
        return [name for _, known in found for name in known]

    entries = [*(update.add or ()), *(update.replace or ())]
    definitions = [entry.definition for entry in entries if entry.definition is not None]
    restored = names([entry.reference for entry in entries if entry.reference])
    removed = names(update.remove or [])
    if update.replace is not None:
        kept = {*restored, *toolset.names_in(definitions, where)}
        removed += [name for name in toolset.tools if name not in kept]
    notices = (
        toolset.withdraw(removed),
        toolset.offer_again(restored),
        toolset.offer(definitions, where),
    )
    return "\n".join(filter(None, notices))


def _names(reference: _Reference, toolset: Toolset) -> list[str]:
    """The known tools that it refers to. A tool such as `shell` is named by its type."""
    if reference.type == "namespace":
        return [n for n, origin in toolset.origins.items() if origin.namespace == reference.name]
    name = qualified(reference.name or reference.type, reference.namespace)
    return [name] if name in toolset.tools and reference.type != "mcp" else []


_NAMED_BY_TYPE = ("tool_search", *CLIENT_TOOLS)
_CALL_TYPES = ("function_call", "custom_tool_call", *(f"{tool}_call" for tool in _NAMED_BY_TYPE))
_OUTPUT_TYPES = ("tool_search_output", *(f"{call}_output" for call in _CALL_TYPES))
_BOOKKEEPING = ("type", "id", "call_id", "status")
"""The fields of a hosted tool's call that mean nothing to the model."""
_CIPHERTEXT_START = "gAAAA"
"""How a Fernet token begins, which is what OpenAI's encrypted content is."""


class ReasoningOptions(LenientModel):
    effort: Effort | None = None
    summary: Any = None
    context: str | None = None
    mode: str | None = None
    experimental: Any = None

    def report_unsupported(self, where: str, skips: Skips) -> None:
        if self.context not in (None, "auto"):
            why = "the chat template and --keep-reasoning decide which reasoning is shown"
            skips.field(f"{where}.context", why)
        if self.mode not in (None, "standard"):
            skips.field(f"{where}.mode", "the model has only one way to reason")
        if self.experimental:
            skips.field(f"{where}.experimental", "the model has only one way to reason")


class _Message(LenientModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Objects | None = None


class _AgentMessage(LenientModel):
    author: str
    recipient: str
    content: Objects


class _ReasoningItem(LenientModel):
    content: Objects | None = None
    summary: Objects | None = None
    encrypted_content: Any = None


class _Call(LenientModel):
    id: Any = None
    call_id: str | None = None
    name: str
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None
    action: Any = None
    operation: Any = None


class _Output(LenientModel):
    id: Any = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    output: str | Objects | None = None
    status: Any = None
    tools: ToolList | None = None


class _AdditionalTools(LenientModel):
    tools: ToolList


class _TextUpdate(LenientModel):
    format: dict[str, Any] | None = None


class _ConfigurationUpdate(LenientModel):
    reasoning: ReasoningOptions | None = None
    text: _TextUpdate | None = None
    tools: ToolUpdate | None = None


class _TimeReminder(LenientModel):
    current_time: str


class HistoryReader:
    """The messages of one request, and the settings that its items have changed so far.

    A worker thread gives it the items in order. Those that add or remove a tool change `toolset`, and
    those that the model cannot be given are reported to `skips`. Images and files go to `attachments`.
    """

    def __init__(self, toolset: Toolset, skips: Skips, attachments: Attachments) -> None:
        self.messages: list[Message] = []
        self.effort: Effort | None = None
        self.format: dict[str, Any] | None = None
        self._toolset = toolset
        self._skips = skips
        self._attachments = attachments
        self._call_ids: dict[str, str] = {}
        """For each call so far, the `call_id` that goes with its item's `id`."""

    def read(self, item: dict[str, Any], where: str) -> None:
        kind = item.get("type") or "message"
        if kind == "message":
            message = validated(item, _Message, where)
            role = "system" if message.role == "developer" else message.role
            content = self._attachments.text_of(message.content, f"{where}.content", role)
            self._append(Message(role, content))
        elif kind == "agent_message":
            self._read_agent_message(validated(item, _AgentMessage, where), where)
        elif kind == "reasoning":
            self._read_reasoning(validated(item, _ReasoningItem, where), where)
        elif kind in _CALL_TYPES:
            self._append(Message("assistant", calls=(self._call(item, where),)))
        elif kind in _OUTPUT_TYPES:
            self._append(self._result(kind, validated(item, _Output, where), where))
        elif kind == "compaction":
            compacted = Compacted.of(item, where)
            for kept in compacted.items:
                self.read(kept, where)
            self._append(Message("user", compacted.message))
        elif kind == "additional_tools":
            self._add_tools(validated(item, _AdditionalTools, where).tools, f"{where}.tools")
        elif kind == "configuration_update":
            self._update(validated(item, _ConfigurationUpdate, where), where)
        elif kind == "current_time_reminder":
            self._tell(f"The time is now {validated(item, _TimeReminder, where).current_time}.")
        elif kind in ("reasoning_deadline", "image_generation_call"):
            self._skips.input(where, kind)
        elif isinstance(kind, str) and kind.endswith("_call"):
            # A hosted tool's turn, from a conversation that began with another provider.
            fields = {key: value for key, value in item.items() if key not in _BOOKKEEPING}
            self._append(
                Message("assistant", f"[{kind}: {json.dumps(fields, ensure_ascii=False)}]")
            )
        else:
            refuse(f"{where}.type", f"is {str(kind)[:60]!r}, which is not supported")

    def _read_agent_message(self, item: _AgentMessage, where: str) -> None:
        """Codex's sub-agents get their tasks and give their results in these."""
        parts = [_unwrapped(part) for part in item.content]
        text = self._attachments.text_of(parts, f"{where}.content", "tool")
        self._append(Message("user", f"Message from {item.author} to {item.recipient}:\n{text}"))

    def _read_reasoning(self, item: _ReasoningItem, where: str) -> None:
        text = self._attachments.text_of(item.content or item.summary, where, "assistant")
        if item.encrypted_content and not item.content:
            self._skips.input(where, "encrypted_content")
        self._append(Message("assistant", reasoning=text))

    def _call(self, item: dict[str, Any], where: str) -> PastCall:
        tool = item["type"].removesuffix("_call")
        call = validated(item | {"name": tool} if tool in _NAMED_BY_TYPE else item, _Call, where)
        if tool in CLIENT_TOOLS:
            arguments = call_arguments(tool, past_arguments(call.action or call.operation))
        elif call.input is None:
            arguments = past_arguments(call.arguments)
        else:
            arguments = {"input": call.input}
        self._call_ids[str(call.id)] = call.call_id or ""
        return PastCall(call.call_id or "", qualified(call.name, call.namespace), arguments)

    def _result(self, kind: str, result: _Output, where: str) -> Message:
        call_id = result.call_id
        if result.tools is not None:
            content = self._toolset.add_found(result.tools, f"{where}.tools")
        elif kind == "shell_call_output" and isinstance(result.output, list):
            content = shell_output(result.output, f"{where}.output")
        else:
            content = self._attachments.text_of(result.output, f"{where}.output", "tool")
        if kind == "apply_patch_call_output":
            outcome = "The patch failed." if result.status == "failed" else "The patch was applied."
            content = f"{outcome}\n{content}".rstrip()
        elif kind == "local_shell_call_output" and result.id and not call_id:
            # This item has only an `id`, which may be either of its call's two.
            call_id = self._call_ids.get(str(result.id), str(result.id))
        name = qualified(result.name, result.namespace) if result.name else ""
        return Message("tool", content, call_id=call_id or "", name=name)

    def _add_tools(self, declared: Objects, where: str) -> None:
        """Tools that come before the conversation has begun are the same as the request's own."""
        if all(message.role == "system" for message in self.messages):
            self._toolset.add(declared, where)
        else:
            self._tell(self._toolset.offer(declared, where))

    def _update(self, update: _ConfigurationUpdate, where: str) -> None:
        if update.reasoning:
            update.reasoning.report_unsupported(f"{where}.reasoning", self._skips)
            self.effort = update.reasoning.effort or self.effort
        if update.text:
            self.format = update.text.format or self.format
        if update.tools:
            self._tell(update_tools(update.tools, f"{where}.tools", self._toolset, self._skips))

    def _tell(self, text: str) -> None:
        if text:
            self._append(Message("system", text))

    def _append(self, new: Message) -> None:
        """Add a message, or merge it into the last one if both belong to the same assistant turn.

        This API gives a turn's reasoning, text and calls as separate items, and templates want them as
        one message. Reasoning that comes after text begins a new turn.
        """
        last = self.messages[-1] if self.messages else None
        if not last or not last.role == new.role == "assistant" or (new.reasoning and last.content):
            self.messages.append(new)
            return
        gap = "\n\n" if last.content and new.content and not last.calls else ""
        self.messages[-1] = replace(
            last,
            content=last.content + gap + new.content,
            reasoning=last.reasoning + new.reasoning,
            calls=last.calls + new.calls,
        )


def _unwrapped(part: dict[str, Any]) -> dict[str, Any]:
    """Codex labels a sub-agent's task as encrypted even if our model wrote it, in plain text."""
    text = part.get("encrypted_content")
    return (
        {"text": text} if isinstance(text, str) and not text.startswith(_CIPHERTEXT_START) else part
    )
