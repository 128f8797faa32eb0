"""The three benchmarks: parsers, models and speed."""
