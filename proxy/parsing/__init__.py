"""Text in, events out: no I/O, no clock, no model names."""
