"""`bench parsers`: how many cases each parser gets right, and what it costs."""
