"""`bench models`: how well a model, or the server at a URL, does what its tools are for.

`calls` scores single answers, and `whole` tasks of several steps. Both go through `running`, which
opens each target and keeps the journal, and both report their scores with `rates`.
"""
