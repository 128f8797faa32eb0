"""A model in this process, asked as a server would be."""

import asyncio
import time

from proxy.api.chat.reply import ChatWriter
from proxy.api.chat.request import ChatBody
from proxy.api.http.bodies import validated
from proxy.runtime.model import LoadedModel
from proxy.support.client import Answer, Json


def ask(model: LoadedModel, body: Json) -> Answer:
    began = time.perf_counter()
    request, toolset = validated(body, ChatBody).translated()
    writer = ChatWriter("", 1, toolset, include_usage=True, logprobs=False)

    async def follow() -> None:
        async for events in model.chat(model.prepare(request)).run():
            for event in events:
                list(writer.take(0, event))

    asyncio.run(follow())
    whole, answer = writer.whole(), Answer(seconds=time.perf_counter() - began)
    answer.add(
        whole | {"choices": [choice | {"delta": choice["message"]} for choice in whole["choices"]]}
    )
    return answer
