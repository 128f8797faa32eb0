"""Applying a grammar to one generation. `guide.py` is the place to start."""
