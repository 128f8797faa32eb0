"""What the model really wrote, and what became of it."""
