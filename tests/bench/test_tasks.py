import pytest

from proxy.bench.tasks import Task


@pytest.mark.parametrize(
    ("calls", "right"),
    [
        ([("a", {"x": "New-York"}), ("a", {"x": [1.0, {"k": 2}], "y": 1})], True),
        ([("a", {"x": [1, {"k": 2}]}), ("a", {"x": "NY"})], True),
        ([("a", {"x": "NY"}), ("a", {"x": "NY"})], False),
        ([("a", {"x": "NY", "z": 1}), ("a", {"x": [1, {"k": 2}]})], False),
        ([("a", {"x": "NY"}), ("a", {"x": [True, {"k": 2}]})], False),
        ([("a", {"x": "NY"})], False),
    ],
)
def test_scoring(calls, right):
    wanted = [{"a": {"x": ["new york", "NY"]}}, {"a": {"x": [[1, {"k": [2]}]], "y": ["", 1]}}]
    assert Task("t", "parallel", [], [], wanted).is_right(calls) == right
