"""From a row of logits to one token."""
