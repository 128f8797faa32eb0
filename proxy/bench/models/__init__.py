"""`bench models`: how well each model calls tools."""
