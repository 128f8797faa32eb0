"""From a format and tool schemas to a grammar, in llguidance's Lark dialect or in GBNF.

`compiler.py` (llguidance) and `gbnf.py` (an upstream) turn a `ConstraintSpec` into grammars. Both use
the same writers of rules: `calls.py` for a call's framing, `tags.py` for arguments written as tags, and
`values.py` for literals, with `schemas.py` walking the schema for the last two. The writers add rules to
a builder, which hides the dialect. Nearly every function here returns a string of grammar text: an
expression, or the name of a rule for one.

Three terms recur:

- A keyword of a schema is *relaxed* if the grammar does not enforce it. Validation still checks it.
- The *open* grammar accepts all that the schema allows, with generous whitespace and with slips that
  the parser repairs, such as a trailing comma. It follows a model that needs no help.
- The *closed* grammar has no undeclared keys, no slips and little whitespace. It is for a model that
  is being masked, which would otherwise stall in any freedom that the grammar leaves.

llguidance splits the text into terminals with a greedy lexer that never backtracks. If two terminals
begin alike, it follows the longer for as long as it can, and cannot return to the shorter. Many rules
are shaped to avoid that.
"""
