"""From a model's name to a GGUF file on disk. `resolve` is the place to start.

It looks on disk, in `ollama/` and in `hub/`, and has `convert/` make a GGUF file of safetensors.
`choice` and `projectors` choose among files by their names, and `inventory` lists and removes what is
stored. All of it blocks, and runs before the server listens or in a command of its own.
"""
