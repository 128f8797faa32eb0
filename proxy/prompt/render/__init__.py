"""What is done for each request, to turn its messages and tools into a prompt.

Under a tool budget, `tool_index` first replaces long tool definitions with an index. `builder` then
takes these steps:

- `images` puts a word in the place of each image.
- `schemas` rewrites the tools whose schemas the template would not print in full.
- `escaping` keeps the text of messages and tools from becoming control tokens.
- `renderer` has `history` put the messages into an order that the template accepts, and renders it.
- `stable_prefix` moves what changes most often to the end of the prompt's head, if that is asked for.
"""
