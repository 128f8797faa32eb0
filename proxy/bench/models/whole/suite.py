"""Our own whole tasks, which suite.toml holds."""

import tomllib
from importlib.resources import files

from proxy.bench.models.whole.task import Turn, WholeTask, parse_call
from proxy.bench.models.whole.worlds import WORLDS
from proxy.support.client import Json

_MAX_STEPS = 10
_ASKS = r"\?|\b(provide|specify|clarify|tell me|let me know|need)\b"
"""A message that asks the user for something."""


def own_whole_tasks() -> list[WholeTask]:
    text = (files(__package__) / "suite.toml").read_text(encoding="utf-8")
    return [_task(id, entry) for id, entry in tomllib.loads(text).items()]


def _task(id: str, entry: Json) -> WholeTask:
    category, world = id.rpartition("-")[0].replace("-", " "), WORLDS[entry["world"]]
    tools, actions = world.tools(), world.names(only_actions=True)
    solution, says = entry.get("solution", []), entry.get("says", [])
    # Where something is to be changed, any tool may do it, and the state shows whether it did.
    is_changing = any(parse_call(call)[0] in actions for call in solution)
    forbidden = [] if is_changing else actions if solution else world.names()
    turns = [Turn(entry["user"], tools, solution, says, entry.get("result"), forbidden)]
    if unclear := entry.get("unclear"):
        turns.insert(0, Turn(unclear, tools, says=[_ASKS], forbidden=actions))
    return WholeTask(id, category, world.system(), turns, world, _MAX_STEPS, entry.get("demand"))
