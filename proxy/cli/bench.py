"""`bench`."""

import logging
import shlex
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated

import typer

from proxy.cli.options import CacheDir, GpuLayers, Threads
from proxy.core.errors import InputError
from proxy.core.settings import CACHE_DIR, ModelSettings
from proxy.support.files import printable

bench = typer.Typer(no_args_is_help=True, help="Measure parsers, models or the engine's speed.")

JsonFile = Annotated[Path, typer.Option("--json", help="Where the results go.")]
HtmlFile = Annotated[Path | None, typer.Option("--html", help="By default, beside the JSON file.")]
Key = Annotated[
    str | None, typer.Option(envvar="TOOLCALL_PROXY_BENCH_KEY", help="The key for a URL.")
]


@bench.command()
def parsers(
    cases: Annotated[
        list[Path] | None, typer.Option(help="A case file. By default, the bundled ones.")
    ] = None,
    templates: Annotated[
        Path | None, typer.Option(help="The folder of the templates that cases name.")
    ] = None,
    format: Annotated[
        list[str] | None,
        typer.Option(help="Only this format's cases. A grammar file is used in its place."),
    ] = None,
    kind: Annotated[list[str] | None, typer.Option(help="Only cases of this kind.")] = None,
    failures: Annotated[
        bool, typer.Option("--failures", help="Show each failure as a diff.")
    ] = False,
    check: Annotated[
        bool,
        typer.Option(
            "--check", help="Exit with 1 if our parser gets a case wrong. Skips the costs."
        ),
    ] = False,
    peers: Annotated[
        Path | None, typer.Option(metavar="VENV", help="An environment with vLLM and SGLang.")
    ] = None,
    adapter: Annotated[
        list[str] | None, typer.Option(metavar="NAME=COMMAND", help="Another parser.")
    ] = None,
    cost: Annotated[
        bool | None, typer.Option("--cost/--no-cost", help="Time each parser too.")
    ] = None,
    json_file: JsonFile = Path("bench-parsers.json"),
    html_file: HtmlFile = None,
) -> None:
    """Run parser cases, whole and streamed. No model is needed."""
    from proxy.bench.parsers import adapters, tables
    from proxy.bench.parsers.cost import add_costs
    from proxy.bench.parsers.run import run
    from proxy.bench.parsers.selection import BUNDLED, select

    chosen = select(cases or BUNDLED, templates, format or [], kind or [])
    commands = adapters.peer_commands(peers) if peers else {}
    commands.update(_adapter_command(given, adapters.OWN) for given in adapter or ())
    timed = not check if cost is None else cost
    with ExitStack() as stack:
        tested: list[adapters.Adapter] = [adapters.OwnParser()]
        for name, command in commands.items():
            tested.append(stack.enter_context(closing(adapters.ExternalParser(name, command))))
        verdicts, diffs = run(tested, chosen)
        report = tables.report(verdicts, diffs, bundled=not cases)
        if timed:
            add_costs(report, tested, list(dict.fromkeys(case.format for _, case in chosen)))
    for name, diff in diffs.items():
        if failures or (check and name.startswith(f"{adapters.OWN}: ")):
            print(printable(f"{name}\n{diff}\n"))
    report.publish(json_file, html_file or json_file.with_suffix(".html"))
    if check and any(not verdict.right for verdict in verdicts if verdict.parser == adapters.OWN):
        raise typer.Exit(1)


def _adapter_command(given: str, reserved_name: str) -> tuple[str, list[str]]:
    """The name and the command's words, from the NAME=COMMAND of `--adapter`."""
    name, _, command = given.partition("=")
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InputError(f"--adapter {given!r}: {error}") from None
    if not words or name in ("", reserved_name):
        raise InputError(f"--adapter takes NAME=COMMAND, not {given!r}")
    return name, words


@bench.command()
def models(
    targets: Annotated[
        list[str],
        typer.Argument(metavar="MODEL|URL...", help="Models, or OpenAI-compatible servers."),
    ],
    bfcl: Annotated[
        Path | None, typer.Option(help="A folder with BFCL's files, in place of our suite.")
    ] = None,
    category: Annotated[list[str] | None, typer.Option(help="Only tasks of this category.")] = None,
    sample: Annotated[int | None, typer.Option(min=1, help="Run only this many tasks.")] = None,
    seed: Annotated[int, typer.Option(help="Chooses the sample.")] = 0,
    tools: Annotated[
        int | None, typer.Option(min=1, help="Give each task this many tools.")
    ] = None,
    tool_budget: Annotated[
        int | None, typer.Option(min=1, help="Compare with and without this budget.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="For each answer.")] = 1024,
    served_model: Annotated[str | None, typer.Option(help="The model's name at a URL.")] = None,
    api_key: Key = None,
    threads: Threads = None,
    gpu_layers: GpuLayers = None,
    cache_dir: CacheDir = CACHE_DIR,
    json_file: JsonFile = Path("bench-models.json"),
    html_file: HtmlFile = None,
) -> None:
    """Run a tool-calling suite. After an interruption, the same command goes on where it stopped."""
    from proxy.bench.models import run as benchmark
    from proxy.bench.models.bfcl import BFCL_CREDIT, bfcl_suite
    from proxy.bench.models.rates import report
    from proxy.bench.models.selection import select
    from proxy.bench.tasks import OWN_CREDIT, own_suite

    logging.getLogger("proxy").setLevel(logging.WARNING)
    suite, credit = (bfcl_suite(bfcl), BFCL_CREDIT) if bfcl else (own_suite(), OWN_CREDIT)
    tasks = select(suite, category or [], sample, seed, tools)
    settings = ModelSettings(
        threads=threads,
        gpu_layers=gpu_layers,
        cache_dir=cache_dir,
        cache_disk=0,
        tool_budget=tool_budget,
    )
    journal = json_file.with_suffix(".partial")
    options = benchmark.Options(max_tokens, served_model, api_key)
    results = benchmark.run(list(dict.fromkeys(targets)), tasks, settings, options, journal)
    source = f"{len(tasks)} tasks, seed {seed}. {credit}"
    report(results, source).publish(json_file, html_file or json_file.with_suffix(".html"))
    journal.unlink()


@bench.command()
def speed(
    model: Annotated[str, typer.Argument(help="As for serve.")],
    against: Annotated[
        str | None, typer.Option(metavar="URL", help="Another server with the same model.")
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            help="plain, streams, calls, drafts, turn, restart, constraint, sampling or memory."
        ),
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Turns for each comparison.")] = 5,
    api_key: Key = None,
    threads: Threads = None,
    gpu_layers: GpuLayers = None,
    cache_dir: CacheDir = CACHE_DIR,
    json_file: JsonFile = Path("bench-speed.json"),
    html_file: HtmlFile = None,
) -> None:
    """Measure the engine. Leave the machine idle meanwhile."""
    from proxy.bench.speed.figures import report
    from proxy.bench.speed.run import SECTIONS, SpeedBenchmark
    from proxy.models.resolve import resolve
    from proxy.support.client import Client

    logging.getLogger("proxy").setLevel(logging.WARNING)
    for name in set(only or ()) - set(SECTIONS):
        raise InputError(f"--only takes {', '.join(SECTIONS)}, not {name!r}")
    other = Client(against, api_key) if against else None
    versus = f" The other server is {other.url}, with {other.model_name}." if other else ""
    local, figures = resolve(model, cache_dir), []
    settings = ModelSettings(threads=threads, gpu_layers=gpu_layers)
    with SpeedBenchmark(local.path, settings, other, repeats) as benchmark:
        for section in only or SECTIONS:
            typer.echo(f"Measuring: {section}", err=True)
            figures += getattr(benchmark, section)()
    setup = f"{local.path.name} on {benchmark.in_process.device}.{versus}"
    report(figures, setup).publish(json_file, html_file or json_file.with_suffix(".html"))
