"""Speculative decoding: proposing several tokens, so that one pass can yield more than one.

    proposer     the interface that the scheduler and the batcher see, and what a draft may cost
    text         proposes the guide's prediction of a call's framing, or a copy that `lookup` finds
    draft_model  proposes what a second model or an MTP head predicts

Each position is still sampled from the model's own distribution, so a draft only decides which
positions get logits. All of this runs on the engine thread.
"""
