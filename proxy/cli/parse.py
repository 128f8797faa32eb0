"""The `parse` command: run the parser, or a whole turn, on text that a model wrote earlier."""

import io
import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from proxy.cli.completion import complete_format
from proxy.core.errors import InputError
from proxy.support.files import decode

if TYPE_CHECKING:
    from proxy.cases.case import Case


def parse(
    format: Annotated[
        str | None,
        typer.Option(help="A format's name or a grammar file.", autocompletion=complete_format),
    ] = None,
    tools: Annotated[Path | None, typer.Option(help="The declared tools, as JSON.")] = None,
    cases: Annotated[
        Path | None, typer.Option(help="Parse each line of this case file instead.")
    ] = None,
    templates: Annotated[
        Path | None, typer.Option(help="The folder of the templates that cases name.")
    ] = None,
    chunk: Annotated[
        int | None,
        typer.Option(
            min=0, help="Feed the parser this many characters at a time, as a stream would."
        ),
    ] = None,
    prompt_end: Annotated[str, typer.Option(help="How the prompt ends, such as '<think>'.")] = "",
    cut: Annotated[
        bool,
        typer.Option(
            "--cut",
            help="The text was truncated by the token limit, so do not complete an open call.",
        ),
    ] = False,
    constrain: Annotated[
        bool,
        typer.Option(
            "--constrain",
            help="Run a whole turn with its retries, on a scripted model that tries to "
            "write the text.",
        ),
    ] = False,
) -> None:
    """Parse a model's raw text from standard input, and print the result as JSON."""
    from proxy.cases.case import Case
    from proxy.cases.files import read_cases, read_tools_file
    from proxy.formats import load_format

    if cases and (tools or prompt_end or cut):
        raise InputError(
            "--tools, --prompt-end and --cut do not go with --cases: each case has its own"
        )
    if cases:
        loaded = read_cases(cases, templates, load_format(format) if format else None)
    elif not format or not tools:
        raise InputError(
            "give --format and --tools with the text on standard input, or give --cases"
        )
    else:
        grammar, declared = load_format(format), read_tools_file(tools)
        text = decode(sys.stdin.buffer.read(), "standard input")
        loaded = [Case(None, grammar, declared, text, prompt_end, "length" if cut else "stop")]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    if constrain:
        return _run_turns(loaded)
    for case in loaded:
        print(case.parse(chunk or 0).as_json())


def _run_turns(cases: "list[Case]") -> None:
    """A case that the server would refuse has an `error` in its line, and the others still run."""
    from proxy.cases.runner import CaseRunner

    logging.getLogger("proxy").setLevel(logging.WARNING)
    runner, refusals = CaseRunner(), []
    for case in cases:
        result = runner.run(case)
        print(result.as_json())
        if result.error:
            refusals.append(
                result.error if case.id is None else f"case {case.id!r}: {result.error}"
            )
    if refusals:
        raise InputError("; ".join(refusals))
