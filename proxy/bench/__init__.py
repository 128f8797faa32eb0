"""The benchmarks: `parsers`, `models`, `speed` and `replay`.

They do not import each other. What they share lies beside them: `report` writes the results, `tasks`
has the tool-calling tasks, `local` sends a request to a model in this process, and `peer` runs another
maker's server. The main thread runs all of it, except where a docstring names another.
"""
