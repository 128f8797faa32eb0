"""The Hugging Face hub: its addresses, downloads from it, and its cache on disk."""
