"""What the inspector's page shows. Only the event loop changes a trace, in the server's own process."""
