"""One streamed completion for each job. Closing the stream is what cancels it upstream."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing

from proxy.core.errors import UpstreamError
from proxy.drivers import Ended, Job, ModelInfo, Output, Piece, Started
from proxy.drivers.upstream.client import UpstreamClient
from proxy.drivers.upstream.kinds import Delta, Json, ServerKind

_NO_TOKEN = -1
"""The id in each `Piece`. An upstream sends text, and one event may be several tokens."""


class UpstreamDriver:
    """Keeps nothing from one job to the next, and runs any number of them at once.

    Queueing, batching and the KV cache are the upstream's business.
    """

    def __init__(self, client: UpstreamClient, kind: ServerKind, info: ModelInfo) -> None:
        self.info = info
        self._client = client
        self._kind = kind

    async def generate(self, job: Job) -> AsyncGenerator[list[Output]]:
        client, stops = self._client, job.stops | self.info.vocabulary.stops
        body = self._request_body(job, stops)
        ending = Delta()  # the finish reason and the token counts, which may come in two events
        partial_line = b""
        outputs: list[Output] = [Started(0, 0)]
        with client.translating_errors():
            async with aclosing(client.stream(self._kind.path, body)) as stream:
                async for data in stream:
                    *lines, partial_line = (partial_line + data).split(b"\n")
                    overran = False
                    for delta in filter(None, (self._parse_line(line, stops) for line in lines)):
                        if delta.text and not ending.finish:
                            outputs.append(Piece(_NO_TOKEN, delta.text))
                        overran |= bool(delta.text and ending.finish)
                        ending.finish = ending.finish or delta.finish
                        ending.counted = delta.counted or ending.counted
                    if overran:
                        # A token ended the turn in this format, but the upstream does not stop at
                        # it. Leaving the stream cancels the rest.
                        break
                    if outputs:
                        yield outputs
                        outputs = []
        if not ending.finish:
            raise UpstreamError(f"the upstream {client.url} broke off in the middle of an answer")
        yield [*outputs, Ended(ending.finish, ending.counted)]

    def _request_body(self, job: Job, stops: frozenset[int]) -> Json:
        tags, controls = "\n".join(job.markers), self.info.vocabulary.controls
        markers = [text for text, token in controls.items() if text in tags and token not in stops]
        body = {"model": self.info.name, "prompt": list(job.tokens), "stream": True}
        return body | self._kind.completion_fields(job, markers)

    def _parse_line(self, line: bytes, stops: frozenset[int]) -> Delta | None:
        """One line of server-sent events. None if it carries no delta."""
        field, _, value = line.partition(b":")
        if field not in (b"data", b"error") or value.strip() == b"[DONE]":
            return None
        data = json.loads(value)
        if field == b"error" or data.get("error") or data.get("object") == "error":
            raise self._client.error_for(500, value.decode(errors="replace"))
        return self._kind.parse_event(data, stops)

    def hang_up(self) -> None:
        self._client.hang_up()

    def close(self) -> None:
        self._client.close()
