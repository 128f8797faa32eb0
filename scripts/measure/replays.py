"""Replays recorded agent runs on generated weights, and prints the tables of the docs.

    python -m scripts.measure.replays RUNS RESULTS [--llama-server PROGRAM] [--only WORD ...]

RUNS is a folder of runs for `bench replay`, and the models get the real chat templates.
Each replay is saved in RESULTS. Ours are run anew, and those of llama-server only where none is
saved. The tables show all that RESULTS holds.

Seconds are measured on shapes whose state has a real model's size, with default flags. They have the
real model's weights too with `--weights real`, which needs a GPU. Tokens are counted on tiny models,
with one token for each byte and a real template's control tokens.

The runs in tests/agent-runs are of OpenCode, Claude Code and Codex, each on two coding tasks against a
scripted model, with their prose replaced and cut to about a quarter. In `claude-code-reminders` the
client puts reminder text beside its tool results.

The pause is long enough for all prefetching, so the figures are the best case of a user who thinks
that long. The two servers do not always read the same prompt. llama-server leaves out Codex's namespaced
tools, and fails Claude Code and Codex on Qwen3.5's template ("System message must be at the
beginning"). We tell the model that a result is an error, and show more of the tools' schemas on
gpt-oss's template. On Gemma 4's, we may resume from a checkpoint before the end of what is cached.
llama-server's date is not moved, which favours it where the template prints the date.
"""

import argparse
import json
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Any

from proxy.bench.replay.recording import read_run
from proxy.bench.replay.run import Pace, replay_run
from proxy.bench.replay.servers import OtherServer
from scripts.llama_source import TEMPLATES, fetch_source
from tests.common import FAMILIES
from tests.gpu import weights
from tests.tiny import write_model

Json = dict[str, Any]

CONTEXT = 65_536
THINK_SECONDS = 600
"""Long enough for any machine, so that the counts do not depend on its speed."""
STABLE, LLAMA_SERVER = "stable-prefix", "llama-server"
_CONTROL = re.compile(r'<\|[\w"]+\|?>|<\w+\|>')


@dataclass(frozen=True)
class Setup:
    """A real template, on generated weights with the kind of state that its model has."""

    name: str
    template: str
    kind: str
    window: int = 0
    says: str | None = None
    """Its one token, where llama-server fails an answer that begins with a random one."""

    def model(self, folder: Path) -> Path:
        """One layer of each kind is enough, since the counts do not depend on the weights."""
        source = (TEMPLATES / self.template).read_text(encoding="utf-8")
        family = FAMILIES[self.template]
        ends = [family["bos_token"] or "<|endoftext|>", family["eos_token"]]
        controls = sorted({*_CONTROL.findall(source), *family["stop"]} - {*ends})
        path = folder / f"{self.name}.gguf"
        write_model(
            path,
            self.kind,
            window=self.window,
            layers=1 if self.kind == "attention" else 2,
            heads=1,
            context=CONTEXT,
            template=source,
            controls=controls + ends,
            says=self.says,
        )
        return path


@dataclass(frozen=True)
class Shape:
    """A real model's shape, by its name in `tests.gpu.weights`, with a template."""

    name: str
    template: str

    def model(self, folder: Path, *, thin: bool) -> Path:
        path = folder / f"{self.name}.gguf"
        source = (TEMPLATES / self.template).read_text(encoding="utf-8")
        weights.write_random(path, weights.SHAPES[self.name + "-thin" * thin], source)
        return path


SHAPES = (
    Shape("Qwen3-8B", "Qwen-Qwen3-0.6B.jinja"),
    Shape("Qwen3.5-9B", "Qwen3.5-4B.jinja"),
    # On its own template, llama-server fails an answer that begins with a random token.
    Shape("gpt-oss-20b", "Qwen-Qwen3-0.6B.jinja"),
)
SETUPS = (
    Setup("qwen3", "Qwen-Qwen3-0.6B.jinja", "attention"),
    Setup("qwen3.5", "Qwen3.5-4B.jinja", "hybrid"),
    Setup("gpt-oss", "openai-gpt-oss-120b.jinja", "sliding-window", 128, "<|channel|>"),
    Setup("gemma4", "google-gemma-4-31B-it.jinja", "sliding-window", 1024),
)


def replay_ours(run: Path, model: Path, saved: Path, flags: list[str]) -> None:
    """The command is run as a user would, so that its report lies beside the JSON file."""
    command = [sys.executable, "-m", "proxy", "bench", "replay", run, model, "--json", saved]
    command += ["--think-time", THINK_SECONDS, "--temperature", 0, *flags]
    saved.unlink(missing_ok=True)
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if not saved.exists():
        sys.exit(done.stderr)


def replay_llama_server(run: Path, model: Path, saved: Path, command: list[str]) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--model", model, "--port", port, "--temp", 0, "--jinja"]
    server = OtherServer(f"http://127.0.0.1:{port}", None, [*command, *map(str, flags)])
    outcomes = replay_run(read_run(run), server, Pace(1, THINK_SECONDS))
    found = {"outcomes": outcomes, "footprint": server.footprint}
    saved.write_text(json.dumps(found, indent=1, default=asdict))


def seconds_table(runs: list[Path], results: Path) -> Iterator[str]:
    """Markdown. A cell has our figure, and then llama-server's."""
    yield (
        "| Run | Shape | Seconds waited | Ratio | Requests that wait a tenth longer | Tokens waited for "
        "| GiB written | Peak RAM, GiB |"
    )
    yield "|---" * 8 + "|"
    for run, shape in product(runs, SHAPES):
        paths = (
            results / f"{run.stem}_{shape.name}_{name}.json" for name in ("default", LLAMA_SERVER)
        )
        saved = [json.loads(path.read_text()) for path in paths if path.exists()]
        if len(saved) < 2:
            continue
        own, other = saved[0]["results"], saved[1]
        sides = ([row["ours"] for row in own["requests"]], other["outcomes"])
        if any(outcome["error"] for side in sides for outcome in side):
            yield f"| {run.stem} | {shape.name} | A request failed |"
            continue
        ours, theirs = ([outcome["first_token_seconds"] for outcome in side] for side in sides)
        late = [a - b for a, b in zip(ours, theirs, strict=True) if a > 1.1 * b]
        footprints = (own["footprints"]["ours"], other["footprint"])
        cells = [
            f"{sum(ours):.1f} / {sum(theirs):.1f}",
            f"{sum(ours) / sum(theirs):.2f}",
            f"{len(late)} of {len(ours)}"
            + (f", by at most {1000 * max(late):,.0f} ms" if late else ""),
            " / ".join(f"{_total(side):,}" for side in sides),
            *(
                " / ".join(f"{each[key] / 2**30:.1f}" for each in footprints)
                for key in footprints[0]
            ),
        ]
        yield f"| {' | '.join([run.stem, shape.name, *cells])} |"


def tokens_table(runs: list[Path], results: Path) -> Iterator[str]:
    """Markdown. A cell is our tokens waited for, and then llama-server's."""
    yield (
        "| Run | Template | Flag | Second message | After a restart | Next day | Another folder "
        "| Whole run | Ratio | Read ahead | Requests that wait longer | Longest prompt |"
    )
    yield "|---" * 12 + "|"
    for run in runs:
        for setup in SETUPS:
            other = results / f"{run.stem}_{setup.name}_{LLAMA_SERVER}.json"
            for flag in ("default", STABLE):
                if (saved := results / f"{run.stem}_{setup.name}_{flag}.json").exists():
                    rows = json.loads(saved.read_text())["results"]["requests"]
                    theirs = json.loads(other.read_text())["outcomes"] if other.exists() else []
                    shown = f"`--{flag}`" if flag == STABLE else ""
                    yield f"| {' | '.join([run.stem, setup.name, shown, *_cells(rows, theirs)])} |"


def _cells(rows: list[Json], theirs: list[Json]) -> Iterator[str]:
    ours = [row["ours"] for row in rows]

    def both(chosen: list[int], *, share: bool = False) -> str:
        if not chosen:
            return ""
        own, other = (_total([each[i] for i in chosen] if each else []) for each in (ours, theirs))
        text = "failed" if own is None else f"{own:,}"
        if share and own is not None:
            text += f" ({own / sum(ours[i]['prompt_tokens'] for i in chosen):.0%})"
        return f"{text} / {'failed' if other is None else f'{other:,}'}" if theirs else text

    for phase in ("second-task", "after-restart", "next-day"):
        first = [index for index, row in enumerate(rows) if row["phase"] == phase][:1]
        yield both(first, share=phase == "second-task")
    # A client may ask for a title first, so the conversation's own request is the last.
    yield both([i for i, row in enumerate(rows) if row["phase"] == "other-folder"][-1:], share=True)
    yield both(list(range(len(rows))))
    own, other = _total(ours), _total(theirs)
    yield f"{other / own:.2f}" if own and other else ""
    yield f"{sum(outcome['read_ahead_tokens'] for outcome in ours):,}"
    excess = [
        a["waited_tokens"] - b["waited_tokens"]
        for a, b in zip(ours, theirs, strict=False)
        if not a["error"] and not b["error"]
    ]
    longer = [tokens for tokens in excess if tokens > 0]
    yield f"{len(longer)}, by at most {max(longer):,}" if longer else "0" * bool(excess)
    longest = (max((o["prompt_tokens"] or 0 for o in each), default=0) for each in (ours, theirs))
    yield " / ".join(f"{tokens:,}" for tokens in longest if tokens)


def _total(outcomes: list[Json]) -> int | None:
    if not outcomes or any(outcome["error"] for outcome in outcomes):
        return None
    return sum(int(outcome["waited_tokens"]) for outcome in outcomes)


def main() -> None:
    models: list[Shape | Setup] = [*SHAPES, *SETUPS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--llama-server", help="the program; without it, only ours are run")
    parser.add_argument("--weights", choices=("thin", "real"), default="thin")
    parser.add_argument("--threads", help="for both servers")
    parser.add_argument(
        "--only",
        nargs="+",
        default=[],
        help=f"names of runs, of models ({', '.join(each.name for each in models)}) and of "
        f"servers (default, {STABLE}, {LLAMA_SERVER}); where none of a kind is named, all are run",
    )
    parser.add_argument("--table", action="store_true", help="run nothing, and print the table")
    arguments = parser.parse_args()
    runs, results = sorted(arguments.runs.glob("*.jsonl")), arguments.results
    kinds = [{r.stem for r in runs}, {m.name for m in models}, {"default", STABLE, LLAMA_SERVER}]
    if unknown := set(arguments.only).difference(*kinds):
        parser.error(f"--only: nothing is named {', '.join(unknown)}")
    if not runs:
        parser.error("RUNS must hold .jsonl files")
    fetch_source()
    chosen = set().union(*(kind & set(arguments.only) or kind for kind in kinds))
    threads = ["--threads", arguments.threads] if arguments.threads else []
    results.mkdir(parents=True, exist_ok=True)
    for each in (each for each in models if each.name in chosen and not arguments.table):
        with tempfile.TemporaryDirectory() as folder:
            if isinstance(each, Shape):
                model = each.model(Path(folder), thin=arguments.weights == "thin")
                flags, servers = threads, chosen - {STABLE}
            else:
                model = each.model(Path(folder))
                flags, servers = [*threads, "--ctx-size", str(CONTEXT)], chosen
            for run, server in product(runs, sorted(kinds[2] & servers)):
                saved = results / f"{run.stem}_{each.name}_{server}.json"
                if run.stem not in chosen:
                    continue
                if server != LLAMA_SERVER:
                    print(saved.stem, file=sys.stderr)
                    replay_ours(run, model, saved, flags + [f"--{STABLE}"] * (server == STABLE))
                elif arguments.llama_server and not saved.exists():
                    print(saved.stem, file=sys.stderr)
                    replay_llama_server(run, model, saved, [arguments.llama_server, *flags])
    print(*seconds_table(runs, results), "", *tokens_table(runs, results), sep="\n")


if __name__ == "__main__":
    main()
