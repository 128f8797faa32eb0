"""Whether the text at one place is a call, and the events for the calls that count.

finder.py tries the grammars in the order that entries.py gives, and delivery.py emits the result.
"""
