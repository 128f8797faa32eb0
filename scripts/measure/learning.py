"""Hides each built-in grammar in turn, learns it from its templates, and runs its clean cases.

    python -m scripts.measure.learning [CASES] [--failures]

Each case names its template and its format. A format is learned from the template alone, with no end
token or vocabulary, and the cases are parsed whole and one character at a time. Then all is done again
with markers that no grammar knows: `<tool_call>` becomes `<gbby_pnyy>`, in templates and cases alike.
The times leave out the compiling of the template.

Three families have cases that are not right. The templates of Granite 3.3, LFM2-8B and LFM2.5-Instruct
never write a call, so there is nothing to learn from. gpt-oss generates the channel before the
recipient, but its template writes them the other way round.

Six of vLLM 0.35.0's `examples/tool_chat_template_*.jinja` cannot be learned either, and depend on their
built-in formats: `glm4` writes no calls, `functiongemma` and `llama4_pythonic` quote numbers,
`llama3.2_pythonic` and `toolace` do not quote strings, and `gemma3_pythonic` leaves out the commas.
"""

import argparse
import codecs
import json
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from proxy.bench.parsers.adapters import OwnParser
from proxy.bench.parsers.run import faults
from proxy.cases.case import Case
from proxy.core.tools import read_tools
from proxy.core.vocabulary import any_of
from proxy.formats import Format, builtin_formats
from proxy.formats.rules import Marker, Rule
from proxy.parsing.find.entries import entries_of
from proxy.prompt.template.detection import learn
from proxy.prompt.template.learning import UnlearnableError
from proxy.prompt.template.sandbox import Template
from scripts.llama_source import TEMPLATES, fetch_source

Json = dict[str, Any]
Rename = Callable[[str], str]

OUTCOMES = ("right", "lost", "wrong text", "wrong value", "not learned")
_TAG = re.compile(r"""[<\[][^\s<>\[\]"=]*[A-Za-z]{3}[^\s<>\[\]"=]*[>\]=]?""")


class RenamedTemplate(Template):
    """Its markers are renamed in its source, and again in its output, where it assembles some."""

    def __init__(self, source: str, rename: Rename) -> None:
        super().__init__(rename(source))
        self._rename = rename

    def render(self, variables: dict[str, Any]) -> str:
        return self._rename(super().render(variables))


def renamer(format: Format) -> Rename:
    """Rotates the letters of the format's tags, and of its openers that are words, by 13."""
    spans = (format.reasoning, format.text)
    texts = [node.text for node in format.nodes(Rule("start")) if isinstance(node, Marker)]
    texts += [text.strip() for span in spans for text in (*span.openers, *span.closers)]
    texts += [*format.frames, *format.stops]
    names = {tag for text in texts for tag in _TAG.findall(text)}
    openers = (*format.automaton.start.markers, *format.reasoning.openers)
    names |= {text for text in openers if text[0].isalpha() and not _TAG.search(text)}
    renamed = {name: codecs.encode(name, "rot13") for name in names}
    if format.quote:
        renamed[format.quote] = "<|qq|>"
    pattern = any_of(renamed)
    return lambda text: pattern.sub(lambda found: renamed[found[0]], text)


@contextmanager
def hidden(name: str) -> Iterator[None]:
    """Takes a grammar from the catalogue, so that the parser cannot fall back on it either."""
    catalogue = builtin_formats()
    whole = dict(catalogue)
    del catalogue[name]
    entries_of.cache_clear()
    try:
        yield
    finally:
        catalogue.clear()
        catalogue.update(whole)
        entries_of.cache_clear()


def outcome(data: Json, format: Format, rename: Rename) -> str:
    """The worst, of the text whole and in pieces. A call that another grammar read is lost."""
    case = Case(
        data["id"],
        format,
        read_tools(data["tools"]),
        rename(data["output"]),
        rename(data["prompt_end"]),
        expect=_renamed(data["expect"], rename),
    )
    found: Counter[str] = Counter()
    for chunks in (None, list(case.output)):
        found += faults(case, OwnParser().parse(case, chunks))
    if found["altered"] or found["invented"]:
        return "wrong value"
    if found["lost"] or any(repair.kind == "format-drift" for repair in case.parse().repairs):
        return "lost"
    return "wrong text" if found else "right"


def _renamed(value: Any, rename: Rename) -> Any:
    if isinstance(value, dict):
        return {key: _renamed(member, rename) for key, member in value.items()}
    if isinstance(value, list):
        return [_renamed(item, rename) for item in value]
    return rename(value) if isinstance(value, str) else value


def measure(cases: list[Json], *, renamed: bool, failures: bool) -> None:
    families: dict[str, dict[str, list[Json]]] = defaultdict(lambda: defaultdict(list))
    for case in cases:
        families[case["format"]][case["template"]].append(case)
    print(f"\n{'renamed' if renamed else 'original':18}", *(f"{o:>12}" for o in OUTCOMES), " CPU s")
    total: Counter[str] = Counter()
    notes, times = [], []
    for family, by_template in sorted(families.items()):
        rename = renamer(builtin_formats()[family]) if renamed else str
        counts: Counter[str] = Counter()
        with hidden(family):
            for name, own_cases in by_template.items():
                template = RenamedTemplate((TEMPLATES / name).read_text(), rename)
                began = time.process_time()
                try:
                    format = learn(template).format
                except UnlearnableError as error:
                    counts["not learned"] += len(own_cases)
                    notes.append(f"{name}: {error}")
                    continue
                finally:
                    times.append(time.process_time() - began)
                results = {case["id"]: outcome(case, format, rename) for case in own_cases}
                counts.update(results.values())
                notes += [f"{id}: {r}" for id, r in results.items() if failures and r != "right"]
        slowest = max(times[-len(by_template) :])
        print(f"{family:18}", *(f"{counts[o]:12}" for o in OUTCOMES), f"{slowest:6.2f}")
        total += counts
    print(f"{'all':18}", *(f"{total[o]:12}" for o in OUTCOMES), f"{max(times):6.2f}")
    print(f"{total['right'] / total.total():.1%} of {total.total()} cases are right.")
    print(f"The median template takes {sorted(times)[len(times) // 2]:.2f} s.", *notes, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", type=Path, nargs="?", default=Path("cases/clean.jsonl"))
    parser.add_argument("--failures", action="store_true", help="name each case that is not right")
    given = parser.parse_args()
    cases = [json.loads(line) for line in given.cases.read_text().split("\n") if line]
    cases = [case for case in cases if case.get("template")]
    fetch_source()
    for renamed in (False, True):
        measure(cases, renamed=renamed, failures=given.failures)


if __name__ == "__main__":
    main()
