"""Following a generation token by token and, as the last resort, constraining it.

`guide` sees each token of a model that runs in this process. `grammar` writes the grammar behind a
guide's mask, and checks the input of a custom tool against that tool's own grammar.

A worker thread makes a guide and its matcher, and from then on only the driver's thread uses them.
"""
