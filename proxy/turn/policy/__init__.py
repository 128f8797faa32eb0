"""Choosing the steps that steer a turn whose output cannot be sent as it is.

`steps` has the steps, and the `Situation` in which they are chosen. `faults` and `loops` say what has
gone wrong. `steering` chooses the steps for it, and leaves faulty calls and JSON answers to `retries`.
`stalls` has the recoveries of a turn in which nothing is invalid. `notes` has the words that the model
is told. docs/tool-calls.md describes the policy for users.
"""
