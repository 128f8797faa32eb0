"""A format plus tool schemas gives a decoding constraint, which llguidance enforces."""
