"""What each POST route does: translate, prepare, and choose the writer. Runs off the event loop."""

from starlette.responses import Response

from proxy.api.chat.reply import ChatWriter
from proxy.api.chat.request import ChatBody
from proxy.api.common.fields import Objects
from proxy.api.completions.request import CompletionBody, TextWriter
from proxy.api.http.metrics import Metrics
from proxy.api.http.replies import Choice, Reply, Writer, json_response
from proxy.api.messages.reply import MessagesWriter
from proxy.api.messages.request import MessagesBody
from proxy.api.responses.reply import ResponsesWriter
from proxy.api.responses.request import ResponsesBody
from proxy.api.responses.store import ResponseStore
from proxy.core.request import Request
from proxy.inspector.traces import Traces
from proxy.runtime.model import LoadedModel
from proxy.turn.context import Prepared


class Protocols:
    def __init__(self, model: LoadedModel, metrics: Metrics, traces: Traces) -> None:
        self._model = model
        self._metrics = metrics
        self._traces = traces
        self._name = model.info.name
        self._store = ResponseStore()

    def chat_completions(self, body: ChatBody) -> Response:
        request, toolset = body.translated()
        prepared, count = self._model.prepare(request), body.n or 1
        writer = ChatWriter(
            self._name,
            count,
            toolset,
            include_usage=body.include_usage,
            logprobs=bool(body.logprobs),
        )
        return self._reply(writer, [self._chat(prepared, i) for i in range(count)], body.stream)

    def completions(self, body: CompletionBody) -> Response:
        request, prompts = body.translated()
        prepared = [self._model.prepare_raw(prompt, request) for prompt in prompts]
        choices = [self._model.complete(each, i) for each in prepared for i in range(body.n or 1)]
        return self._reply(TextWriter(self._name, body, prompts), choices, body.stream)

    def apply_template(self, body: ChatBody) -> Response:
        return json_response(
            {"prompt": self._model.prompt_encoder.render(body.translated()[0]).text}
        )

    def responses(self, body: ResponsesBody) -> Response:
        earlier, added = body.items(self._store)
        request, toolset = body.translated(earlier, added)

        def keep(id: str, output: Objects) -> None:
            self._store.keep(id, [*earlier, *added, *output])

        choice = self._chat(self._model.prepare(request), 0)
        return self._reply(ResponsesWriter(self._name, body, toolset, keep), [choice], body.stream)

    def messages(self, body: MessagesBody) -> Response:
        request = self._from_messages(body)
        prepared = self._model.prepare(request)
        writer = MessagesWriter(self._name, prepared.size, thinking=bool(request.thinking))
        return self._reply(writer, [self._chat(prepared, 0)], body.stream)

    def count_tokens(self, body: MessagesBody) -> Response:
        request, prompt_encoder = self._from_messages(body), self._model.prompt_encoder
        size = len(prompt_encoder.render(request).tokens) + prompt_encoder.count(request.prefill)
        return json_response({"input_tokens": size})

    def _from_messages(self, body: MessagesBody) -> Request:
        return body.translated(thinks_by_default=bool(self._model.settings.thinking))

    def _chat(self, prepared: Prepared, choice: int) -> Choice:
        return self._traces.following(self._model.chat(prepared, choice))

    def _reply(self, writer: Writer, choices: list[Choice], stream: bool | None) -> Reply:
        observed = [self._metrics.observed(choice) for choice in choices]
        return Reply(
            writer,
            observed,
            stream=bool(stream),
            may_refuse=self._model.info.capabilities.may_refuse,
        )
