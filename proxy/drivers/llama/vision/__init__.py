"""Images in the engine.

`image_tokens` stand for an image in a prompt, and `encoding` gives their embeddings to a pass.
`projector_trial` measures a projector in a process of its own, before the model is planned.
"""
