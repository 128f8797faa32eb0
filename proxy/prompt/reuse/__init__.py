"""Recognising what was in an earlier prompt, so that its tokens and its state are reused.

- `own_turns` finds our turns in what clients send back, by their `canonical` form.
- `store` keeps those turns, and defines their records in the cache's journal.
- `branch_points` says where later prompts will diverge, so that the engine takes checkpoints there.
- `tokenizing` tokenizes only what is new.
"""
