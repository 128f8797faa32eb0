"""A driver for a model that another server runs: llama-server, vLLM or SGLang.

It sends token ids to that server's raw completion route and gets text back, so the chat template
and the parsing stay ours. `connecting.connect` is the way in.
"""
