"""The data behind the inspector page: what the model really generated, and what became of it."""
