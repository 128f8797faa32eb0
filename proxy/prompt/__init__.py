"""From a request's messages and tools to the tokens that this model expects.

`encoder` is the way in. It joins the three parts:

- `template/` finds out about the chat template when the model is loaded.
- `render/` makes a prompt of each request.
- `reuse/` recognises our own turns when a client sends them back.

`limits` refuses a far too long request before all of it has been rendered, `truncation` shortens one
that asks for that, and `contents` tells the inspector what a prompt holds.

Worker threads render prompts, several at once, and so does the driver's thread for a prefetch. What
they share is fixed at load, apart from caches, which have a lock or are replaced as a whole. The event
loop runs only `TurnTokenCache.remember`, `TurnStore.clear`, `RoleTokenFilter` and `Contents.of`.
"""
