"""The cases that `bench parsers` was asked for."""

from dataclasses import replace
from pathlib import Path

from proxy.cases.case import Case, read_cases
from proxy.core.errors import InputError
from proxy.formats import builtin_formats, load_format


def select(
    files: list[Path], templates: Path | None, formats: list[str], kinds: list[str]
) -> list[tuple[str, Case]]:
    """Each case with the name of its file. `formats` are names or grammar files."""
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
