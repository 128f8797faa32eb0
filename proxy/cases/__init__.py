"""Case files, which hold a model's text and what is needed to parse it, and ways to run them."""
