"""A small agent. It is a client of the server like any other, and `loop` is the place to start."""
