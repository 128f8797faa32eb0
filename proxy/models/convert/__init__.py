"""Converting safetensors to GGUF, without torch."""
