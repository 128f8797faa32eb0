"""A chat template, and what is found out about it when the model is loaded."""
