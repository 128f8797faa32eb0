"""The start of the answer that a client supplies, as the model itself would have written it."""

from proxy.core.request import Request
from proxy.formats import Format


def prefill_thinks(request: Request, format: Format) -> bool:
    """Whether the prefill begins with reasoning, in its own field or in the model's own markers."""
    openers = format.reasoning.openers
    return bool(openers and request.prefill_reasoning) or request.prefill.startswith(openers)


def prefill_text(request: Request, format: Format, prompt_end: str) -> str:
    """All that follows the prompt. Reasoning stays open unless the answer's text has begun."""
    answer = request.prefill and format.text.opener + request.prefill
    is_open = format.opens_reasoning(prompt_end)
    frame = _message_opener(format)
    start = "" if prompt_end.endswith(frame) else frame
    if not prefill_thinks(request, format):
        if prompt_end.endswith(format.text.openers):
            return request.prefill
        return answer and format.reasoning_closer * is_open + start + answer
    if request.prefill.startswith(format.reasoning.openers):
        opener = next(filter(request.prefill.startswith, format.reasoning.openers))
        thought = request.prefill.removeprefix(opener)
    else:
        # Markers that frame whole messages touch their text. Others stand on lines of their own.
        opener, newline = format.reasoning.openers[0], "" if format.frames else "\n"
        thought = newline + request.prefill_reasoning
        if answer:
            thought += newline + format.reasoning_closer + newline * 2 + frame + answer
    if not is_open:
        return start + opener + thought
    return thought.removeprefix("\n") if prompt_end.endswith("\n") else thought


def _message_opener(format: Format) -> str:
    """In a format whose reasoning is a message of its own, the marker that opens each message."""
    closer = format.reasoning_closer
    others = [frame for frame in format.frames if frame != closer]
    return others[0] if closer in format.frames and others else ""
