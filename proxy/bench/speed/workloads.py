"""The requests of `bench speed`."""

import random
import secrets

from proxy.bench.tasks import own_suite
from proxy.support.client import Json

_WORDS = ["harbour", "tide", "ferry", "rope", "lamp", "north", "gull", "stone", "boat", "wind"]
_CODE = '''def high_water(readings, threshold):
    """Return the hours at which the water stood above the threshold."""
    hours = []
    for hour, level in enumerate(readings):
        if level > threshold:
            hours.append({"hour": hour, "level": level})
    return hours
'''


def filler(words: int) -> str:
    """Random words after a random start."""
    return " ".join([secrets.token_hex(2), *random.choices(_WORDS, k=words)])


def story(number: int, tokens: int) -> Json:
    subject = _WORDS[number % len(_WORDS)]
    prompt = (
        f"Chapter {number + 1}. The {subject}\n\nThis is a long story. It began on the day when"
    )
    return {"prompt": prompt, "max_tokens": tokens, "temperature": 0.8}


def chat(question: str, tokens: int, system: str = "", **more: object) -> Json:
    messages = [{"role": "system", "content": system}] * bool(system)
    messages.append({"role": "user", "content": question})
    return {"messages": messages, "max_tokens": tokens, "temperature": 0, **more}


def short_calls() -> list[Json]:
    tasks = [task for task in own_suite() if task.category == "single"]
    return [chat(task.messages[-1]["content"], 80, tools=task.tools) for task in tasks]


def copying() -> Json:
    tool = next(
        t for task in own_suite() for t in task.tools if t["function"]["name"] == "write_file"
    )
    return chat(f"Save this code, unchanged, as tides.py:\n{_CODE}", 120, tools=[tool])


def many_tools(count: int) -> list[Json]:
    """Each differs from the others, so that nothing is compiled once for several."""
    known = list(
        {t["function"]["name"]: t["function"] for k in own_suite() for t in k.tools}.values()
    )
    tools = []
    for number in range(count):
        function = known[number % len(known)]
        schema = function["parameters"]
        properties = {f"{key}_{number}": value for key, value in schema["properties"].items()}
        renamed = {
            "properties": properties,
            "required": [f"{key}_{number}" for key in schema["required"]],
        }
        own = {"name": f"{function['name']}_{number}", "parameters": schema | renamed}
        tools.append({"type": "function", "function": function | own})
    return tools
