"""The HTTP plumbing, which knows no protocol: routing, guards, bodies, replies and metrics."""
