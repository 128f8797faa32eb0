"""A token's log probabilities, in the shape that Chat Completions and Responses share."""

from proxy.api.http.failures import Json
from proxy.turn.events import TokenLogprob


def logprob_entry(scored: TokenLogprob) -> Json:
    others = [_token(*alternative) for alternative in scored.alternatives]
    return _token(scored.piece, scored.logprob) | {"top_logprobs": others}


def _token(piece: bytes, logprob: float) -> Json:
    return {"token": piece.decode(errors="replace"), "logprob": logprob, "bytes": list(piece)}
