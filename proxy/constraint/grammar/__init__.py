"""From a format and tool schemas to a grammar, in llguidance's Lark dialect or in GBNF."""
