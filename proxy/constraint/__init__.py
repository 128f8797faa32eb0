"""Constrained decoding of tool calls and JSON answers.

`grammar` compiles a format and a request's schemas into a grammar. `decoding` applies that grammar
to one generation, with llguidance in this process or as GBNF on an upstream server.
"""
