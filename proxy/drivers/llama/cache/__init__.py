"""The prompt cache: which tokens have been evaluated, and where their state is.

Only a sequence in the context can run, and each has a `Slot`. As a slot grows, its new state is
copied to a store in *blocks*, which are named after the tokens that lead up to them. So a token's
state is copied and written once, conversations share the blocks of a common prefix, and evicting a
slot usually copies nothing.

    prompt_cache  gives a request a slot with the longest prefix of its prompt that can be had
    slots         a sequence of the context
    blocks        how a state is cut into blocks, and which blocks a prompt can use
    store         keeps the blocks in RAM and on `disk`
    saving        from a slot to the store
    restoring     from the store to a slot
    checkpoints   where a model that cannot truncate its state gets checkpoints
    prefetch      prefills a conversation's next prompt while there is nothing else to do

The engine thread only copies between the device and reserved buffers, one block at a time, so that a
request can overtake any longer task. The store's own threads do the rest: allocating, checksums and
files.
"""
