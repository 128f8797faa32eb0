"""The benchmarks, one to a folder: `parsers`, `models`, `speed` and `replay`.

They do not import each other. What they share lies beside them: `report` writes the results,
`tasks` has the tool-calling tasks, and `local` sends a request to a model in this process.
"""
