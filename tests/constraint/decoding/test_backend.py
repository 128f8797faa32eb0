"""The cache of compiled constraints."""

from proxy.constraint.decoding.gbnf_backend import GbnfBackend
from proxy.constraint.grammar.spec import ConstraintSpec
from proxy.core.tools import Tool
from proxy.formats import load_format


def test_the_sixteen_most_recently_used_constraints_are_cached():
    backend = GbnfBackend(load_format("hermes"))
    specs = [ConstraintSpec((Tool(f"t{index}"),)) for index in range(17)]
    compiled = [backend.compile(spec) for spec in specs[:16]]
    assert backend.compile(specs[0]) is compiled[0]
    backend.compile(specs[16])
    assert backend.compile(specs[0]) is compiled[0]
    assert backend.compile(specs[2]) is compiled[2]
    assert backend.compile(specs[1]) is not compiled[1]
