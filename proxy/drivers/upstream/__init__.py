"""A driver for a model that another server runs: llama-server, vLLM or SGLang.

It sends token ids to that server's raw completion route and gets text back, so the chat template
and the parsing stay ours. `connecting.connect` is the way in, and blocks. After that the `driver`
streams on the event loop, while worker threads use the `tokenizer`. Both go through one `client`.
"""
