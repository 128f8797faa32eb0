"""llama.cpp in this process: an engine with continuous batching and a prompt cache.

Start at `engine`, which owns the thread, and go on to `scheduler`, which runs each step:

    admission   whether a waiting request can start
    batching    which tokens go into the next forward pass ("pass" for short)
    aborting    a long pass on a CPU, which gives way to a request that arrives
    generation  one request's tokens, with its `sampling` and its `drafts`
    device_sampling
                when the GPU cuts each row of logits to its best tokens
    cache       which sequence of the context a request gets, and what moves to RAM and disk
    draft_model when a second model or an MTP head drafts, in its `draft_context`
    vision      encoding the images of a prompt, which stand in it as `image_tokens`
    costs       the measured time of a pass, which sizes prefill chunks and drafts

These see the model only through `backend.Backend`, so they are tested without one. Only `binding`,
`expert_trial`, `fitting`, `loading`, `measurements`, `plan_loading` and `projector_trial`
need llama.cpp itself.

An embedding model uses none of that. `embedding` loads it as its `embedding_plan` says, and gives an
`embedding_engine`, which has a thread of its own.
"""
