from tests.test_layers import imports

BENCHMARKS = {("proxy", "bench", name) for name in ("parsers", "models", "speed")}


def test_no_other_part_of_bench_imports_a_benchmark():
    crossing = [
        (".".join(module), ".".join(other))
        for module, used in imports()
        for other in used
        if module[:2] == ("proxy", "bench") and other[:3] in BENCHMARKS - {module[:3]}
    ]
    assert crossing == []
