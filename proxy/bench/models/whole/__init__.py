"""Whole tasks: an agent's loop on simulated tools, with a verdict on the state in which it ends.

`task` says what such a task is. Ours come from `suite`, with the tools of `worlds`, and BFCL's from
`bfcl`. `attempt` has a model try one, `failures` says why it failed, and `run` compares the targets.
"""
