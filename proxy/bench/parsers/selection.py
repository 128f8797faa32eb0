"""The cases that `bench parsers` was asked for."""

from dataclasses import replace
from pathlib import Path

from proxy.cases.case import Case
from proxy.cases.files import read_cases
from proxy.core.errors import InputError
from proxy.formats import builtin_formats, load_format

_BENCH = Path(__file__).parents[1]
# A wheel has the cases in this package, and a checkout has them at its top.
_CASES = next(path for root in (_BENCH, _BENCH.parents[1]) if (path := root / "cases").is_dir())
BUNDLED = [_CASES / f"{name}.jsonl" for name in ("clean", "damaged", "reported", "extra")]


def select(
    files: list[Path], templates: Path | None, formats: list[str], kinds: list[str]
) -> list[tuple[str, Case]]:
    """Each case with the name of its file. `formats` are names or grammar files.

    A grammar file replaces the built-in format of the same name. If it has a new name and is the
    only format given, it is used for every case.
    """
    wanted = {format.name: format for format in map(load_format, formats)}
    new = [format for name, format in wanted.items() if name not in builtin_formats()]
    for_all = new[0] if len(new) == len(wanted) == 1 else None
    cases = [
        (path.stem, replace(case, format=wanted.get(case.format.name, case.format)))
        for path in files
        for case in read_cases(path, templates, for_all, judged=True)
    ]
    known = sorted({case.kind for _, case in cases})
    for kind in set(kinds) - set(known):
        raise InputError(f"no case is of the kind {kind!r}; there are {', '.join(known)}")
    chosen = [
        (file, case)
        for file, case in cases
        if (not wanted or case.format.name in wanted) and (not kinds or case.kind in kinds)
    ]
    if not chosen:
        raise InputError("no case has that format and kind")
    return chosen
