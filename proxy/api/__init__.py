"""HTTP. Each protocol only translates to the one request type, and from the one event stream."""
