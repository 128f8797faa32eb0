"""`keep_alive`: a number of seconds, or a duration as Go writes one, such as "1h30m"."""

import math
import re

from proxy.api.http.bodies import refuse

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
_PART = re.compile(f"({_NUMBER})({'|'.join(_UNITS)})")
_DURATION = re.compile(f"[-+]?(?:(?P<bare>{_NUMBER})|(?:{_PART.pattern})+)")
_LONGEST_TEXT = 100
FOR_EVER = 2**63 / 1e9
"""The seconds of Go's longest duration, about 292 years, which Ollama uses for "no limit"."""


def keep_alive_seconds(value: object) -> float | None:
    """None if nothing is asked for. A negative duration is infinite."""
    if value is None or value == "":
        return None
    seconds = _parsed(value) if isinstance(value, str) else value
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        refuse(
            "keep_alive",
            'must be a number of seconds or a duration such as "5m" or "1h30m", or -1 for ever',
        )
    return float(seconds) if 0 <= seconds < FOR_EVER else math.inf


def _parsed(text: str) -> float | None:
    """A number without a unit counts as seconds, since settings forms send "-1" and "300"."""
    if len(text) > _LONGEST_TEXT or not (match := _DURATION.fullmatch(text)):
        return None
    if match["bare"]:
        return float(text)
    seconds = math.fsum(float(number) * _UNITS[unit] for number, unit in _PART.findall(text))
    return -seconds if text.startswith("-") else seconds
