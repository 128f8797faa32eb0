"""What every protocol needs of HTTP: the application, guards, bodies, replies and metrics."""
