"""From a request's messages and tools to the prompt that this model expects.

When a model is loaded, `detection` finds its format, with the help of `learning`, and `probing`
finds the `quirks` of its chat `template`. Both work by rendering probes: small made-up
conversations whose words are easy to find in the output.

For each request, `builder` then takes these steps:

- `schema_rewriting` rewrites the tools whose schemas the template would not print in full.
- `escaping` keeps the text of messages and tools from becoming control tokens.
- `history` rearranges the messages into an order that the template accepts.
- `variables` turns them into the template's variables, and renders it.

Two flags trade the template's own layout for a longer cached prefix, as far as `cache_probing` finds
that it allows. For `--stable-prefix`, `reordering` moves the system text behind the tools, and
`volatile` moves its paths to its end. For `--keep-reasoning`, `retention` puts old reasoning back.

`budget` replaces long tool definitions with an index, and `overflow` refuses a far too long request
before all of it has been rendered.
"""
