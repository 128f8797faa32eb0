"""One turn: from a prepared request to the events that the client gets.

`chat` runs the turn, and carries out the steps that steer it. It keeps all that the model sees in a
`transcript`, from which `jobs` makes what the driver is asked. `review` parses what comes back and
checks it, with `authorship` as the last check, and asks `policy` for steps if it cannot be sent.
`emitter` queues the rest for the client, and `trace` writes down what happened for the inspector.

A worker thread may construct a `Chat`. From `run` on, this package runs on the event loop, and hands
rendering, tokenizing and the compiling of grammars to worker threads.

In this package, "prefill" is the start of the answer where the request supplies one. It is the
engine's phase of that name only where durations and progress are measured.
"""
