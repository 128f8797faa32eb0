"""The HTTP API. A protocol only translates: its body to a `Request`, and events to its reply.

- `http/` knows no protocol. It reads bodies, guards the server, sends replies and counts them.
- `common/` holds what two or more protocols share.
- Each protocol has a file, or a folder if it is large, and imports from no other protocol.
- `app.py` makes an application of the protocols, for any `runtime.interface.Models`.

A handler translates its request and makes its writer on a worker thread. From then on only the event
loop uses them.
"""
