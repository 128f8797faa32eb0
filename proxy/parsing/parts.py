"""Where the name, the keys and the values stand in the text of a call or a JSON answer.

The turn compares these places with the text that the server wrote, to see who decided on each.
"""

import sys
from dataclasses import dataclass
from typing import Literal

from proxy.core.schema import ANY, Schema


@dataclass(slots=True)
class Part:
    """One stretch of the text. Until it has been read whole, its `end` lies beyond all text.

    A "literal" is a string with its quotes, a number or a constant, and "raw" is a value between
    tags. A "bracket" only begins an object or an array, whose members are parts of their own. The
    "list" is all the arguments, in a format that puts brackets around them.
    """

    kind: Literal["name", "list", "key", "literal", "raw", "bracket"]
    start: int
    end: int = sys.maxsize
    schema: Schema = ANY
    quote: int = 0
    """The length of each of the quotes around a string."""
    required: bool = False
    """For a key, whether its object must have it."""
