"""`formats`."""

from pathlib import Path
from typing import Annotated

import typer

from proxy.cli.options import CacheDir
from proxy.files import read_text
from proxy.formats import Format, builtin_formats
from proxy.formats.writing import write_calls
from proxy.settings import CACHE_DIR


def formats(
    detect: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL|TEMPLATE", help="Say which format this model or template has, and why."
        ),
    ] = None,
    cache_dir: CacheDir = CACHE_DIR,
) -> None:
    """List the formats, each with an example."""
    if detect is None:
        for format in builtin_formats().values():
            print(f"{format.name}  {format.description}\n  {_example(format)}\n")
        return
    from proxy.prompt import detection
    from proxy.prompt.template import FALLBACK, Template

    path = Path(detect).expanduser()
    if path.suffix in (".jinja", ".jinja2", ".j2") or (path.is_file() and not _is_model(path)):
        found = detection.detect(Template(read_text(path), origin=detect))
    else:
        from proxy.drivers.llama.binding import Model
        from proxy.models.resolve import resolve

        model = Model(resolve(detect, cache_dir).path, 0, vocabulary_only=True)
        words = model.vocabulary()
        template = Template(
            model.template() or FALLBACK, words.spell(words.bos), words.spell(words.eos)
        )
        found = detection.detect(template, words.controls | words.added)
    print(f"{found.format.name}\n  why: {found.reason}\n  example: {_example(found.format)}")


def _is_model(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix == ".gguf" or file.read(4) == b"GGUF"


def _example(format: Format) -> str:
    return write_calls(format, [("find", {"q": "tern", "n": 2})]).strip().replace("\n", "\\n")
