"""Two ends of a link, in one process."""

import asyncio
import socket

import pytest

from proxy.core.errors import ContextOverflowError
from proxy.runtime.remote.link import Link


class End:
    def __init__(self):
        self.link, self.heard = Link(self), []

    def hear(self, what):
        self.heard.append(what)

    async def talk(self):
        yield "accepted"
        self.link.notify(End.hear, "snapshot")
        raise ContextOverflowError(9, 8)


def test_a_notification_never_overtakes_an_item_and_an_error_crosses_whole():
    async def run():
        ours, theirs = End(), End()
        for end, its_socket in zip((ours, theirs), socket.socketpair(), strict=True):
            await end.link.open(its_socket)
        with pytest.raises(ContextOverflowError, match="9 tokens > 8 maximum") as raised:
            async for item in ours.link.stream(End.talk):
                ours.hear(item)
        ours.link.abort()
        await theirs.link.closed
        assert (ours.heard, raised.value.param) == (["accepted", "snapshot"], "messages")

    asyncio.run(run())
