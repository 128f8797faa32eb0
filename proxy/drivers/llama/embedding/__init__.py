"""Embedding models: from a GGUF file to a thread that turns texts into vectors."""
