"""`bench models`: how well each model calls tools, and what repair and the constraint add."""
