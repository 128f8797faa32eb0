"""Speculative decoding: proposing several tokens, so that one pass can yield more than one."""
