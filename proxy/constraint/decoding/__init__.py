"""Holding one generation to a grammar."""
