"""One streamed completion for each job. Closing the stream is what cancels it upstream."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing

from proxy.core.errors import UpstreamError
from proxy.drivers import Ended, Job, ModelInfo, Output, Piece, Started
from proxy.drivers.upstream.kinds import Chunk, Kind
from proxy.drivers.upstream.link import Link

_NO_TOKEN = -1


class UpstreamDriver:
    def __init__(self, link: Link, kind: Kind, info: ModelInfo) -> None:
        self.info = info
        self._link = link
        self._kind = kind

    async def generate(self, job: Job) -> AsyncGenerator[list[Output]]:
        link, vocabulary = self._link, self.info.vocabulary
        stops = job.stops | vocabulary.stops
        tags = "\n".join(job.markers)
        markers = [
            t for t, token in vocabulary.controls.items() if t in tags and token not in stops
        ]
        body = {"model": self.info.name, "prompt": list(job.tokens), "stream": True}
        body |= self._kind.completing(job, markers)
        last, rest = Chunk(), b""
        outputs: list[Output] = [Started(0, 0)]
        with link.translating_errors():
            async with aclosing(link.stream(self._kind.path, body)) as stream:
                async for data in stream:
                    *lines, rest = (rest + data).split(b"\n")
                    overran = False
                    for chunk in filter(None, (self._chunk(line, stops) for line in lines)):
                        if chunk.text and not last.finish:
                            outputs.append(Piece(_NO_TOKEN, chunk.text))
                        overran |= bool(chunk.text and last.finish)
                        last = Chunk("", last.finish or chunk.finish, chunk.counted or last.counted)
                    if overran:  # past a token that ends this format's turn, and not the server's
                        break
                    if outputs:
                        yield outputs
                        outputs = []
        if not last.finish:
            raise UpstreamError(f"the upstream {link.url} broke off in the middle of an answer")
        yield [*outputs, Ended(last.finish, last.counted)]

    def _chunk(self, line: bytes, stops: frozenset[int]) -> Chunk | None:
        field, _, value = line.partition(b":")
        if field not in (b"data", b"error") or value.strip() == b"[DONE]":
            return None
        data = json.loads(value)
        if field == b"error" or data.get("error") or data.get("object") == "error":
            raise self._link.error_for(500, value.decode(errors="replace"))
        return self._kind.chunk(data, stops)

    def hang_up(self) -> None:
        self._link.hang_up()

    def close(self) -> None:
        self._link.close()
