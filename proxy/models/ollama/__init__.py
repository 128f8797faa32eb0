"""The models that Ollama has stored."""
