"""From a history to the prompt that this model expects."""
