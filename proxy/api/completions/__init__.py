"""OpenAI's Completions API: raw text in, raw text out."""
