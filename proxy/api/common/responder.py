"""What every protocol's handlers use to run the model and send its answer."""

import json
from collections.abc import Awaitable
from dataclasses import replace

from starlette.types import Message, Receive, Scope, Send

from proxy.api.http.middleware import received
from proxy.api.http.replies import Choice, Json, Reply, Writer
from proxy.api.http.tallies import Observer, observed
from proxy.inspector.conversations import Sent
from proxy.inspector.stand_ins import with_stand_ins
from proxy.inspector.traces import Traces
from proxy.runtime.model import LoadedModel
from proxy.turn.context import Prepared


class _NamedReply(Reply):
    """A reply that gives its request's id in `x-request-id`, by which the inspector lists it too."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        def with_header(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                header = (b"x-request-id", self._writer.request_id.encode())
                message["headers"] = [*message["headers"], header]
            return send(message)

        await super().__call__(scope, receive, with_header)


class Responder:
    """Holds the served model, and sees to it that every answer is counted and every chat traced.

    No field changes after construction, so handlers call it from worker threads, several at once.
    Its methods only set an answer up. Nothing is generated, traced or counted until the event loop
    runs the `Reply`.
    """

    def __init__(self, model: LoadedModel, observer: Observer, traces: Traces) -> None:
        self.model = model
        self._observer = observer
        self._traces = traces

    def chat(
        self,
        writer: Writer,
        prepared: Prepared,
        stream: bool | None,
        *,
        count: int = 1,
        resolved: Json | None = None,
    ) -> Reply:
        """The reply with `count` chat turns, whose events the inspector records as they pass.

        With the fields of `resolved` in its body, the request needs nothing that is stored here.
        """
        path, body, handover = received.get()
        if handover:
            prepared = replace(prepared, id=handover.request_id)
            writer.adopt(handover)
        writer.request_id = prepared.id
        messages, fields = prepared.request.messages, json.dumps(resolved or {}).encode()
        if self._traces.limit:
            body, fields = with_stand_ins(body, messages), with_stand_ins(fields, messages)
        sent = Sent(path, body, fields.decode(), writer.stored_as)
        choices = [
            self._traces.traced(
                self.model.chat(prepared, choice),
                sent,
                choice,
                handover.trace_id + choice if handover else None,
            )
            for choice in range(count)
        ]
        return self._reply(writer, choices, stream)

    def reply(self, writer: Writer, choices: list[Choice], stream: bool | None) -> Reply:
        if handover := received.get().handover:
            writer.request_id = handover.request_id
            writer.adopt(handover)
        return self._reply(writer, choices, stream)

    def _reply(self, writer: Writer, choices: list[Choice], stream: bool | None) -> Reply:
        may_refuse = self.model.info.capabilities.may_refuse
        if handover := received.get().handover:
            may_refuse &= not handover.frames  # it is too late for an error's status
        return _NamedReply(
            writer,
            [observed(choice, self._observer) for choice in choices],
            stream=bool(stream),
            may_refuse=may_refuse,
        )
