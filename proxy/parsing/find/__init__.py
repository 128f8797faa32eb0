"""Whether the text at one place is a call, and the events for the calls that count."""
