"""The ids of our calls. Each holds the id of its request, by which the turn is found again."""

import secrets

_REQUEST_DIGITS, _CALL_DIGITS = 16, 8


def new_request_id() -> str:
    return secrets.token_hex(_REQUEST_DIGITS // 2)


def new_call_id(prefix: str, request_id: str) -> str:
    return prefix + request_id + secrets.token_hex(_CALL_DIGITS // 2)


def request_id_of(call_id: str) -> str:
    """For an id that is not ours, the result is text that names no request."""
    return call_id[-_REQUEST_DIGITS - _CALL_DIGITS : -_CALL_DIGITS]
