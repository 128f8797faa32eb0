"""Images in the engine: the projector, and the tokens that stand for an image."""
