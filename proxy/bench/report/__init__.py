"""A benchmark's result as tables and plots, for the terminal, as JSON and as HTML."""
