"""The errors that a user can act on. Each message is one line that names the cause."""

from typing import Any


class ProxyError(Exception):
    """Base of the errors that are shown without a traceback."""

    def __reduce__(self) -> tuple[Any, ...]:
        """An error can cross to another process, whatever its class's `__init__` takes."""
        return _restore, (type(self), self.args), vars(self)


def _restore(kind: type[ProxyError], args: tuple[object, ...]) -> ProxyError:
    return kind.__new__(kind, *args)


class FormatError(ProxyError):
    """A format is unknown, or its grammar file has a mistake."""


class InputError(ProxyError):
    """A file or value that the user gave cannot be read."""


class ImageError(ProxyError):
    """A model cannot be given an image. The message has no subject: it follows the image's place."""


class ModelError(ProxyError):
    """A model cannot be found, converted, loaded or run."""


class UpstreamError(ProxyError):
    """The upstream cannot be reached, is too slow, or failed. Our client gets the HTTP `status`."""

    def __init__(self, message: str, status: int = 502) -> None:
        super().__init__(message)
        self.status = status


class TemplateError(ProxyError):
    """A chat template cannot be compiled or rendered."""


class RequestError(ProxyError):
    """A request cannot be served as it stands.

    `param` names the field at fault, and `code` is a label for programs, as in OpenAI's errors.
    """

    status = 400

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class QueueFullError(RequestError):
    status = 429

    def __init__(self) -> None:
        super().__init__("the queue is full; try again, or raise --max-queue")


class ModelLostError(RequestError):
    """The model crashed or hung while it had the request."""

    status = 502

    def __init__(self, cause: str) -> None:
        super().__init__(cause, code="model_process_ended")


class SchemaNotMetError(RequestError):
    """The request demands a valid call or answer, and the model gave none in several tries."""

    status = 422

    def __init__(self, rule: str, param: str) -> None:
        super().__init__(f"the model failed in several tries: {rule}", param, "schema_not_met")


class ContextOverflowError(RequestError):
    """The prompt leaves no room to answer.

    Do not reword the message: clients look for it to know that they must compact their history.
    """

    def __init__(self, tokens: int, limit: int, *, exact: bool = True) -> None:
        count = tokens if exact else f"at least {tokens}"
        message = f"prompt is too long: {count} tokens > {limit} maximum"
        super().__init__(message, "messages", "context_length_exceeded")
