"""The text around calls: reasoning, headers, prose and the tags that stray into it.

scanner.py reads the turn, and hands each place where a call may begin to the finder.
"""
