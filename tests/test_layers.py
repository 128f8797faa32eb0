"""Imports point one way, in the order that docs/architecture.md gives."""

import ast
from graphlib import TopologicalSorter

from tests.common import ROOT

TABLE = (ROOT / "docs" / "architecture.md").read_text().partition("| Package | Job |")[2]
ROWS = [line.split("|")[1] for line in TABLE.partition("\n\n")[0].splitlines()[2:]]
LAYERS = {name.strip(" `"): depth for depth, row in enumerate(ROWS) for name in row.split(",")}


def imports():
    """For each module of `proxy`, as a tuple of names, the modules that it imports."""
    found = {}
    for path in (ROOT / "proxy").rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        found[parts[:-1] if parts[-1] == "__init__" else parts] = ast.parse(path.read_text())
    for module, tree in found.items():
        used = set()
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                base = tuple(node.module.split("."))
                used |= {(*base, a.name) if (*base, a.name) in found else base for a in node.names}
            elif isinstance(node, ast.Import):
                used |= {tuple(alias.name.split(".")) for alias in node.names}
        yield module, used


def test_a_package_imports_only_from_those_below_it():
    upward = [
        (".".join(module), ".".join(other))
        for module, used in imports()
        for other in used
        if other[0] == "proxy" and module[1:2] not in ((), ("__main__",), other[1:2])
        if LAYERS.get(other[1], len(ROWS)) <= LAYERS.get(module[1], len(ROWS) - 1)
    ]
    assert upward == []
    packages = {path.parent.name for path in ROOT.glob("proxy/*/__init__.py")}
    assert packages == LAYERS.keys()


def test_no_modules_import_each_other():
    assert ("proxy", "cli") in TopologicalSorter(dict(imports())).static_order()


def test_one_package_touches_ctypes():
    users = {module[:4] for module, used in imports() if ("ctypes",) in used}
    assert users == {("proxy", "drivers", "llama", "binding")}
