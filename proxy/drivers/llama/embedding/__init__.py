"""Embedding models: `loading` turns a GGUF file into an `engine`, which turns texts into vectors.

The embedder's thread alone runs the model. Any thread may tokenize.
"""
