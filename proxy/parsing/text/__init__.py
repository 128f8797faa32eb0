"""The text around calls: reasoning, headers, prose and the tags that stray into it."""
