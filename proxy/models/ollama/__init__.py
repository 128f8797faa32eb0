"""The models that Ollama has stored: their files, their settings, and which of them we can serve."""
