"""`bench replay`: the prompt tokens that each request of a recorded run waits for, and why."""
