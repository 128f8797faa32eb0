import json
from collections import Counter

import pytest

from proxy.bench.models.running import RefusedError
from proxy.bench.models.whole.attempt import Attempt
from proxy.bench.models.whole.bfcl import bfcl_whole_tasks
from proxy.bench.models.whole.failures import Failure, failure_of
from proxy.bench.models.whole.suite import own_whole_tasks
from proxy.bench.models.whole.task import parse_call, solve
from proxy.core.errors import InputError
from proxy.support.client import Answer
from tests.bench.saved import results
from tests.serving import Served, hermes, listening

TASKS = {task.id: task for task in own_whole_tasks()}


def answer(step):
    """A step is text, text and a finish reason in a list, or a call as a name and arguments."""
    if isinstance(step, Exception):
        raise step
    delta, finish = {"content": step}, "stop"
    if isinstance(step, list):
        delta["content"], finish = step
    elif isinstance(step, tuple):
        function = {"name": step[0], "arguments": json.dumps(step[1])}
        delta = {"tool_calls": [{"index": 0, "id": "c", "type": "function", "function": function}]}
    result = Answer()
    result.add({"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})
    return result


def failure(task, *steps):
    """The last step is repeated."""
    left = list(steps)
    attempt = Attempt(task, lambda _: answer(left.pop(0) if left[1:] else left[0]), 100)
    attempt.run()
    return failure_of(attempt)


def test_the_suite_has_each_kind_of_task():
    counts = Counter(task.category for task in TASKS.values())
    assert (len(counts), counts.total(), min(counts.values())) == (7, 60, 6)


@pytest.mark.parametrize("id", TASKS)
def test_no_task_is_finished_by_an_idle_model(id):
    assert failure(TASKS[id], "")
    if TASKS[id].category != "no call":
        assert failure(TASKS[id], "Done.")


@pytest.mark.parametrize("id", [id for id, task in TASKS.items() if not task.turns[-1].says])
def test_a_task_is_finished_by_its_solution(id):
    task, steps = TASKS[id], ["Which one?"] * (len(TASKS[id].turns) - 1)
    turn = task.turns[-1]
    keys = {t["function"]["name"]: t["function"]["parameters"]["properties"] for t in turn.tools}
    for name, args, keywords in map(parse_call, turn.solution):
        steps.append((name, dict(zip(keys[name], args, strict=False)) | keywords))
    last = {"required": ("final_result", turn.result), "response_format": json.dumps(turn.result)}
    assert failure(task, *steps, last.get(task.demand, "Done.")) is None


GET = ("get_order", {"order_id": 5012})
TRACK = ("track_parcel", {"tracking_number": "TRK-88213"})


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([RefusedError("no")], Failure.ERROR),
        ([["It is in", "length"]], Failure.TOKEN_LIMIT),
        ([GET, ""], Failure.EMPTY_TURN),
        (['{"name": "get_order", "arguments": {}} Wait.'], Failure.CALL_AS_TEXT),
        (["Let me look it up:"], Failure.ANNOUNCED),
        ([GET], Failure.REPEATED_CALL),
        ([("get_order", {}), "Sorry."], Failure.INVALID_CALL),
        ([("cancel_order", {"order_id": 5012}), "Done."], Failure.UNASKED_CALL),
        ([GET, TRACK, "It is on the moon."], Failure.WRONG_ANSWER),
    ],
)
def test_a_failure_is_classed(steps, expected):
    assert failure(TASKS["lookup-1"], *steps) is expected


def test_an_answer_counts_if_it_has_what_the_tools_said():
    task = TASKS["lookup-1"]
    assert failure(task, GET, TRACK, solve(task.turns[0], task.simulate())[-1]) is None
    assert failure(TASKS["required-1"], "It is foggy.") is Failure.DEMAND_IGNORED


def test_two_servers_are_compared_task_by_task(command):
    right, wrong = Served("Rome."), Served(hermes("find_contact", name="Italy"), "Milan.")
    with listening(right.app) as first, listening(wrong.app) as second:
        flags = ("--whole-tasks", "--category", "no call")
        status, shown = command("bench", "models", first, second, *flags)
    finished = {(r["target"], r["task"]): r["finished"] for r in results("models")}
    assert (status, finished[first, "no-call-2"], finished[second, "no-call-2"]) == (0, True, False)
    assert f"{first} against {second} wins 1" in " ".join(shown.split())


def test_a_local_model_is_compared_with_and_without_recovery(command, tiny):
    flags = ("--whole-tasks", "--sample", 1, "--max-tokens", 4, "--threads", 1)
    assert command("bench", "models", tiny, *flags)[0] == 0
    assert [result["mode"] for result in results("models")] == ["default", "no recovery"]


def test_bfcls_tasks_run_on_its_own_simulated_tools(tmp_path):
    with pytest.raises(InputError, match="multi_turn"):
        bfcl_whole_tasks(tmp_path)
    tool = {
        "name": "add",
        "description": "",
        "parameters": {"type": "dict", "properties": {"n": {"type": "integer"}}},
    }
    task = {
        "id": "t",
        "question": [[{"role": "user", "content": "Add 2."}], []],
        "initial_config": {"Sum": {"total": 1}},
        "involved_classes": ["Sum"],
        "missed_function": {"1": ["add"]},
    }
    files = {
        "data/BFCL_v4_multi_turn_miss_func.json": json.dumps(task),
        "data/possible_answer/BFCL_v4_multi_turn_miss_func.json": json.dumps(
            {"id": "t", "ground_truth": [[], ["add(2)"]]}
        ),
        "data/multi_turn_func_doc/sum.json": json.dumps(tool),
        "constants/executable_backend_config.py": (
            "MULTI_TURN_FUNC_DOC_FILE_MAPPING = {'Sum': 'sum.json'}\n"
            "CLASS_FILE_PATH_MAPPING = {'Sum': 'leaderboard.sums'}\n"
            "STATELESS_CLASSES = []"
        ),
        "sums.py": (
            "class Sum:\n"
            "    def _load_scenario(self, state, long_context=False): self.total = state['total']\n"
            "    def add(self, n): self.total += n"
        ),
    }
    for name, text in files.items():
        (path := tmp_path / "leaderboard" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    [task] = bfcl_whole_tasks(tmp_path)
    assert [len(turn.tools) for turn in task.turns] == [0, 1]
    assert failure(task, "I cannot.", ("add", {"n": 2}), "Done.") is None
    assert failure(task, "I cannot.", ("add", {"n": 3}), "Done.") is Failure.NOT_DONE
