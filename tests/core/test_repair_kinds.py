"""The manual's table of repairs lists every kind that the server can report, and no other."""

import re

from proxy.core.events import RepairKind
from tests.common import ROOT


def documented_kinds():
    """Each name in the first column of the table under the heading "Repairs"."""
    page = (ROOT / "docs" / "tool-calls.md").read_text()
    section = page.partition("\n## Repairs\n")[2].partition("\n## ")[0]
    cells = re.findall(r"(?m)^\|([^|]*)\|", section)
    return [kind for cell in cells for kind in re.findall(r"`([^`]+)`", cell)]


def kinds_in_grammar_files():
    """An alternative that ends in `-> some_name` is reported as the repair `some-name`."""
    texts = (path.read_text() for path in (ROOT / "grammars").rglob("*.lark"))
    names = (name for text in texts for name in re.findall(r"(?m)\s->\s*(\w+)\s*(?:$|[|)/])", text))
    return {name.replace("_", "-") for name in names}


def test_the_table_of_repairs_lists_each_kind_once():
    kinds = {kind.value for kind in RepairKind} | kinds_in_grammar_files()
    assert sorted(documented_kinds()) == sorted(kinds)
