"""Literals, rewritten as JSON of the declared type while they arrive."""
