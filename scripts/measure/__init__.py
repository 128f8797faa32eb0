"""Microbenchmarks, for developers. Run each from the checkout, as `python -m scripts.measure.NAME`.

Unlike those of `toolcall-proxy bench`, they use the tests' helpers and generated models.
docs/benchmarks.md has their figures.
"""
