"""The HTTP API. A protocol only translates: its body to a `Request`, and events to its reply.

- `http/` knows no protocol. It reads bodies, guards the server, sends replies and counts them.
- `common/` holds what two or more protocols share.
- Each protocol has a folder with `request.py`, `reply.py` and `routes.py`, and imports from no
  other protocol's folder.
- `protocols.py` lists the protocols, and `assembly.py` makes an application of them: for `app.py`,
  whose model is in this process, and for `processes/`, whose models each have their own.
"""
