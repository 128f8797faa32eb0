"""A token's log probabilities, in the shape that Chat Completions and Responses share."""

from proxy.api.http.replies import Json
from proxy.turn.events import Scored


def logprob_entry(scored: Scored) -> Json:
    others = [_token(*alternative) for alternative in scored.alternatives]
    return _token(scored.piece, scored.logprob) | {"top_logprobs": others}


def _token(piece: bytes, logprob: float) -> Json:
    return {"token": piece.decode(errors="replace"), "logprob": logprob, "bytes": list(piece)}
