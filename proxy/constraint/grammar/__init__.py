"""From a format and one schema to a grammar in llguidance's Lark dialect.

A grammar is compiled only as the last resort, for a call or a JSON answer that the request demands.
`matcher.py` does that, with these writers of rules: `calls.py` for a call's framing, `tags.py` for
arguments written as tags, and `values.py` for literals, with `schemas.py` walking the schema for the
last two. Nearly every function here returns a string of grammar text: an expression, or the name of
a rule for one.

The grammar has only the keywords that a mask may help with: types, keys, enums, patterns and formats.
It has no bounds and no lengths, since to enforce one would cut a value. Validation checks those.

llguidance splits the text into terminals with a greedy lexer that never backtracks. If two terminals
begin alike, it follows the longer for as long as it can, and cannot return to the shorter. Many rules
are shaped to avoid that.
"""
