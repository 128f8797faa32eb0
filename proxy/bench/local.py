"""Chat Completions requests to a model in this process, with no HTTP in between."""

import asyncio
import time

from proxy.api.chat import ChatBody, ChatWriter
from proxy.api.http.bodies import validated
from proxy.runtime.model import LoadedModel
from proxy.support.client import Answer, Json


def ask(model: LoadedModel, body: Json) -> Answer:
    """Run one request to its end, on an event loop of its own, and time it."""
    began = time.perf_counter()
    request, toolset = validated(body, ChatBody).translated()
    writer = ChatWriter("", 1, toolset, include_usage=True, logprobs=False)

    async def run_turn() -> None:
        async for events in model.chat(model.prepare(request)).run():
            for event in events:
                list(writer.take(0, event))

    asyncio.run(run_turn())
    response = writer.whole()
    answer = Answer(seconds=time.perf_counter() - began)
    # An `Answer` collects streamed chunks, so the whole message is given to it as one delta.
    choices = [choice | {"delta": choice["message"]} for choice in response["choices"]]
    answer.add(response | {"choices": choices})
    return answer
