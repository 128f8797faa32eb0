"""From a format and one schema to a grammar in llguidance's Lark dialect.

A grammar is compiled only as the last resort, for a call or a JSON answer that the request demands.
`matcher` does that, with the rules that `calls` writes for a call's framing and for arguments between
tags, and `values` for literals. Nearly every function in those returns a string of grammar text: an
expression, or the name of a rule for one. `lark` collects the rules.

A custom tool brings a grammar of its own. `custom_syntax` parses it, and `custom_checks` compiles it
to check an input afterwards. It is never a mask.

A mask's grammar has only the keywords that it may help with: types, keys, enums, patterns and formats.
It has no bounds and no lengths, since to enforce one would cut a value. Validation checks those.

llguidance splits the text into terminals with a greedy lexer that never backtracks. If two terminals
begin alike, it follows the longer for as long as it can, and cannot return to the shorter. Many rules
are shaped to avoid that.
"""
