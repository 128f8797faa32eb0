"""`formats`: listing the tool-call formats, and detecting or learning that of a model."""

import io
import sys
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from proxy.cli.options import CacheDir
from proxy.core.errors import InputError
from proxy.core.settings import CACHE_DIR
from proxy.formats import Format, builtin_formats
from proxy.formats.writing import write_calls
from proxy.support.chat_templates import read_chat_template
from proxy.support.files import printable

if TYPE_CHECKING:
    from proxy.prompt.template.sandbox import Template


def formats(
    detect: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL|TEMPLATE",
            help="Say which format this model or chat template uses, and why.",
        ),
    ] = None,
    learn: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL|TEMPLATE",
            help="Learn a format from the chat template, and print it as a grammar file.",
        ),
    ] = None,
    cache_dir: CacheDir = CACHE_DIR,
) -> None:
    """List the built-in tool-call formats, each with an example."""
    if detect is not None and learn is not None:
        raise InputError("give either --detect or --learn")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    if learn is not None:
        _print_learned(learn, cache_dir)
    elif detect is not None:
        _print_detected(detect, cache_dir)
    else:
        for format in builtin_formats().values():
            print(f"{format.name}  {format.description}\n  {_example(format)}\n")


def _print_learned(name: str, cache_dir: Path) -> None:
    from proxy.prompt.template.detection import learn
    from proxy.prompt.template.learning import UnlearnableError

    try:
        print(learn(*_template_and_tokens(name, cache_dir)).source, end="")
    except UnlearnableError as error:
        raise InputError(f"no format can be learned from {name}, since {error}") from None


def _print_detected(name: str, cache_dir: Path) -> None:
    from proxy.prompt.template.detection import detect

    found = detect(*_template_and_tokens(name, cache_dir))
    lines = (found.format.name, f"  why: {found.reason}", f"  example: {_example(found.format)}")
    print(printable("\n".join(lines)))


def _template_and_tokens(name: str, cache_dir: Path) -> "tuple[Template, Collection[str]]":
    """A template file, or a model's template with the model's special tokens."""
    from proxy.prompt.template.sandbox import CHATML, Template

    path = Path(name).expanduser()
    if path.suffix in (".jinja", ".jinja2", ".j2") or (path.is_file() and not _is_model(path)):
        return Template(read_chat_template(path), origin=name), ()
    from proxy.drivers.llama.binding import Model
    from proxy.models.resolve import resolve

    model = Model(resolve(name, cache_dir).path, 0, vocabulary_only=True)
    vocabulary = model.vocabulary()
    source = model.template() or CHATML
    template = Template(
        source, vocabulary.token_text(vocabulary.bos), vocabulary.token_text(vocabulary.eos)
    )
    return template, vocabulary.controls | vocabulary.added


def _is_model(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix == ".gguf" or file.read(4) == b"GGUF"


def _example(format: Format) -> str:
    return write_calls(format, [("find", {"q": "tern", "n": 2})]).strip().replace("\n", "\\n")
