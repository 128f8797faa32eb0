"""Recognising what was in an earlier prompt, so that its tokens and its state are reused."""
