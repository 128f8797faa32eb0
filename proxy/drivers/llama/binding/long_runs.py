"""Cutting a text so that llama.cpp's tokenizer survives it.

For some vocabularies llama.cpp splits words with C++'s regular expressions. Those recurse for each
character of a match, so a word of about 30,000 letters would overflow the stack and end the process.
"""

from itertools import pairwise

import regex

_LONGEST_RUN = 4096
_MARGIN = 256
"""No cut is made this close to a run's end, where a control token such as `<|im_end|>` may begin."""
_KINDS = (r"[\p{L}\p{M}]", r"\p{N}", r"[^\p{L}\p{N}]")
_RUNS = [regex.compile(rf"(?<!{kind}){kind}{{{_LONGEST_RUN + _MARGIN},}}") for kind in _KINDS]
_PROBE = regex.compile("|".join(f"{kind}{{{_MARGIN}}}" for kind in _KINDS))
"""It matches at some multiple of `_LONGEST_RUN` in any run to be cut, which saves a full search."""


def safe_parts(text: str) -> list[str]:
    """The text, cut inside each very long run of letters, of digits, or of other characters."""
    if not any(_PROBE.match(text, at) for at in range(0, len(text), _LONGEST_RUN)):
        return [text]
    runs = (run.span() for pattern in _RUNS for run in pattern.finditer(text))
    step = _LONGEST_RUN
    cuts = {cut for start, end in runs for cut in range(start + step, end - _MARGIN, step)}
    return [text[start:end] for start, end in pairwise([0, *sorted(cuts), len(text)])]
