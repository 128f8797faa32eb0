"""Plumbing that knows nothing of models: files, this machine, an HTTP client, child processes."""
