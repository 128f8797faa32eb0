"""The types that every other package shares: requests, events, errors, tools and settings."""
