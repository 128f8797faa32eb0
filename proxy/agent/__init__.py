"""A small agent. It is a client of the server like any other, and `loop` is the place to start.

`config/` reads which MCP servers to use, and `tools` connects to them. The sessions with those servers
run on a thread of their own, and all else on the main thread.
"""
