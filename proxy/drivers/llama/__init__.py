"""llama.cpp in this process: an engine with continuous batching and a prompt cache.

Start at `engine`, and go on to `scheduler`, which admits requests and runs each step:

    batching     which tokens go into the next forward pass ("pass" for short)
    generation   one request's tokens
    costs        the measured time of a pass, which sizes prefill chunks and drafts
    cache        which sequence of the context a request gets, and what moves to RAM and disk
    speculative  drafts, so that one pass can yield several tokens
    sampling     from a row of logits to one token
    vision       encoding the images of a prompt

These see the model only through `backend.Backend`, so they are tested without one. `loading` has `fit`
plan the memory, and loads the model through `binding`. `embedding` has a small engine of its own.

A temporary thread loads the model and times it. From then on the engine thread alone runs all of this
package, and the event loop only calls `Engine`. A class that other threads may use says so.
"""
