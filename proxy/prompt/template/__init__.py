"""A chat template, and what is found out about it when the model is loaded.

`sandbox` runs the template, and `scans` keeps its loops fast. The other modules render `probes`:

- `probing` finds its `quirks`, which say in what shape it takes messages and tools.
- `delimiters` finds the tokens that begin and end a message.
- `detection` finds its format, and has `learning` write one if no built-in format fits.
"""
