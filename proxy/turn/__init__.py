"""One turn, from a request to its events: prompt, driver and parser, under the constraint."""
