"""From a row of logits to one token.

`sampler` applies a request's settings. It draws by `ranked` where few tokens can win, and by `rejection`
where many can. `device` decides when the GPU cuts each row to its best tokens first.
"""
