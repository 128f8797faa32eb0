"""`bench speed`: how fast the engine and the server are."""
