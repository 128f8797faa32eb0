"""More tools than a budget allows, and a model that is given their definitions on demand."""

import re

from tests.common import tool


def numbered(number):
    made = tool(
        f"tool_{number}",
        ["value"],
        value={"enum": [number], "description": f"detail-{number} " + "word " * 60},
    )
    made["function"]["description"] = f"Does job {number}. It has more to say."
    return made


TOOLS = [numbered(number) for number in range(120)]


def continuing(turn):
    """A script that goes on from wherever the prompt leaves it."""

    def script(prompt):
        begun = prompt.rpartition("assistant\n")[2]
        return turn.removeprefix(re.sub(r"\n+Tool definition: .*}", "", begun))

    return script


def answered(result):
    calls = result["message"]["tool_calls"]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "ok"} for call in calls]
    return [result["message"], *results]


def defined(prompt):
    return [int(number) for number in re.findall(r"detail-(\d+)", prompt) if number != "0"]
