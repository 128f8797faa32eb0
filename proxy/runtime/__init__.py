"""A loaded model, with all that the turns on it share."""
