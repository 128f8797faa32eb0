"""The raw completions of llama-server, vLLM or SGLang, over HTTP."""
