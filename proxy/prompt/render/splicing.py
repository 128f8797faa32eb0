"""Text before a message's calls, for a template that would print it after their results.

Such a template also takes the text for the final answer, and closes the turn. So it is given the
message without the text, and the text is then inserted into its output where the model wrote it.
"""

import re
import secrets
from dataclasses import replace

from proxy.core.errors import TemplateError
from proxy.core.request import Message


class Splicer:
    """Owns the texts that were taken out for one rendering, on the thread that renders.

    `_texts` maps a tag to each text that has not been put back yet. The tag is prefixed to the name
    of the message's first call, which marks the place in the output. It is random, so that no
    message can hold it, and `put_back` removes it from the prompt.
    """

    def __init__(self, call_opener: str) -> None:
        self._opener = call_opener
        self._tag = f"s{secrets.token_hex(12)}"
        self._texts: dict[str, str] = {}

    def take_text(self, turn: Message) -> Message:
        if not turn.calls:
            return turn
        first = turn.calls[0]
        if turn.content.strip():
            tag = f"{self._tag}n{len(self._texts)}e"
            self._texts[tag] = turn.content
            first = replace(first, name=tag + first.name)
        return replace(turn, content="", calls=(first, *turn.calls[1:]))

    def put_back(self, prompt: str) -> str:
        """Inserts each text before the last call opener that precedes its tag."""
        if not self._texts:
            return prompt
        parts = re.split(rf"({self._tag}n\d+e)", prompt)
        for index in range(1, len(parts), 2):
            before, opener, after = parts[index - 1].rpartition(self._opener)
            if opener:  # a template may repeat the name, as in the call's result
                parts[index - 1] = before + self._texts.pop(parts[index], "") + opener + after
        if self._texts:
            raise TemplateError("the chat template leaves no place for the text before a call")
        return "".join(parts[::2])
