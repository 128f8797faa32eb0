"""One attempt at a whole task: a plain agent's loop, and the verdict after each of the user's turns."""

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from proxy.api.common.toolset import parameters
from proxy.bench.models.running import Ask, RefusedError
from proxy.bench.models.whole.task import State, Turn, WholeTask, solve
from proxy.bench.tasks import Call, decoded_calls, fits, is_valid
from proxy.support.client import Answer, Json

_RESULT_TOOL = "final_result"
_JSON_TYPES = {str: "string", int: "integer", bool: "boolean"}
_ABSENT = object()


@dataclass
class TurnRun:
    """What happened between one message of the user and the next."""

    tools: list[Json]
    answers: list[Answer] = field(default_factory=list)
    calls: list[tuple[Call, str]] = field(default_factory=list)
    """Each call that was run, with its result."""
    unasked: int = 0
    """How many of those calls nobody had asked for."""
    result: Any = None
    """The structured result, if the model has given one that fits its schema."""
    error: str = ""
    has_right_state: bool = False
    is_right: bool = False


class Attempt:
    """The loop has no guards and no retries of its own, so that it shows what the server does.

    `_twin` is a second simulation, on which the task's solution is run.
    """

    def __init__(self, task: WholeTask, ask: Ask, max_tokens: int) -> None:
        self.task = task
        self.messages: list[Json] = [{"role": "system", "content": task.system}] * bool(task.system)
        self.turns: list[TurnRun] = []
        self._ask = ask
        self._max_tokens = max_tokens
        self._simulation, self._twin = task.simulate(), task.simulate()

    def run(self) -> None:
        """It ends at the first turn that fails."""
        for turn in self.task.turns:
            self.turns.append(run := self._run_turn(turn))
            if not run.is_right:
                break

    def _run_turn(self, turn: Turn) -> TurnRun:
        before, needed = self._twin.state(), solve(turn, self._twin)
        wanted = self._twin.state()
        body, may_change = self._body(turn), _differences(wanted, before)
        run = TurnRun(body["tools"])
        self.messages.append({"role": "user", "content": turn.user})
        has_ended = False
        while not has_ended and len(run.answers) < self.task.max_steps:
            try:
                answer = self._ask(body | {"messages": self.messages})
            except RefusedError as refusal:
                run.error = str(refusal)
                return run
            run.answers.append(answer)
            self.messages.append(answer.message)
            run.result = self._structured_result(answer, turn)
            has_ended = run.result is not None or not answer.calls
            if not has_ended:
                self._run_calls(answer, turn, run, may_change)
        got = Counter(result for each in (*self.turns, run) for _, result in each.calls)
        has_results = not self.task.needs_results or Counter(needed) <= got
        run.has_right_state = has_results and not _differences(wanted, self._simulation.state())
        run.is_right = has_ended and run.has_right_state and not run.unasked
        run.is_right &= _has_answered(turn, run)
        return run

    def _body(self, turn: Turn) -> Json:
        body: Json = {"tools": turn.tools, "max_tokens": self._max_tokens}
        if self.task.demand == "required":
            body |= {"tools": [*turn.tools, _result_tool(turn)], "tool_choice": "required"}
        elif self.task.demand == "response_format":
            format = {"name": "result", "strict": True, "schema": _result_schema(turn)}
            body["response_format"] = {"type": "json_schema", "json_schema": format}
        return body

    def _structured_result(self, answer: Answer, turn: Turn) -> Any:
        """As in pydantic-ai, a valid result ends the run, and any calls beside it are not made."""
        given = decoded_calls(answer)
        if self.task.demand == "response_format" and not given:
            try:
                given = [(_RESULT_TOOL, json.loads(answer.text))]
            except ValueError:
                return None
        elif self.task.demand != "required":
            return None
        return next((call[1] for call in given if is_valid(call, [_result_tool(turn)])), None)

    def _run_calls(self, answer: Answer, turn: Turn, run: TurnRun, may_change: set[str]) -> None:
        for sent, call in zip(answer.calls, decoded_calls(answer), strict=True):
            (name, arguments), before = call, self._simulation.state()
            if name == _RESULT_TOOL and self.task.demand == "required":
                result = f"Error: the arguments must fit {json.dumps(_result_schema(turn))}"
            elif all(tool["function"]["name"] != name for tool in turn.tools):
                result = f"Error: there is no tool {name!r}"
            elif not isinstance(arguments, dict):
                result = "Error: the arguments are not a JSON object"
            else:
                result = self._simulation.call(name, **arguments)
            changed = _differences(before, self._simulation.state())
            run.unasked += name in turn.forbidden or bool(changed - may_change)
            run.calls.append((call, result))
            self.messages.append({"role": "tool", "tool_call_id": sent["id"], "content": result})


def _has_answered(turn: Turn, run: TurnRun) -> bool:
    """An answer that the token limit has cut off is none."""
    last = run.answers[-1]
    if turn.result is not None:
        return fits(run.result, turn.result)
    says_all = all(re.search(pattern, last.text, re.IGNORECASE) for pattern in turn.says)
    return says_all and last.finish != "length"


def _differences(wanted: State, found: State) -> set[str]:
    return {key for key in wanted | found if wanted.get(key, _ABSENT) != found.get(key, _ABSENT)}


def _result_schema(turn: Turn) -> Json:
    types = {key: {"type": _JSON_TYPES[type(value)]} for key, value in (turn.result or {}).items()}
    return parameters(types, *types)


def _result_tool(turn: Turn) -> Json:
    description = "Give the final result, which ends the conversation."
    function = {"name": _RESULT_TOOL, "description": description}
    return {"type": "function", "function": function | {"parameters": _result_schema(turn)}}
