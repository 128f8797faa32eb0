import pytest

from proxy.bench.tasks import Task, is_valid, own_suite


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


def test_the_tasks_with_a_system_text_expect_valid_calls_and_are_not_in_the_usual_suite():
    added = own_suite(instructed=True)[len(own_suite()) :]
    assert {(task.category, task.messages[0]["role"]) for task in added} == {("system", "system")}
    for task in added:
        calls = [
            (name, {key: values[0] for key, values in accepted.items()})
            for call in task.calls
            for name, accepted in call.items()
        ]
        assert all(is_valid(call, task.tools) for call in calls), task.id
