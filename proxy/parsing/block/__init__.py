"""Reading one block of calls by one grammar.

walk.py follows the grammar, and puts what it finds into the `Block` of record.py. It leaves slots to
names.py, arguments.py and raw.py, and damaged tags to near_misses.py. Arguments go into the
`OpenCall` of calls.py.
"""
