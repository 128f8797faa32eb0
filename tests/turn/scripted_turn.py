"""A whole turn on the model of the case files, which goes on as if a refused token had been written."""

import asyncio
from dataclasses import dataclass, field, replace
from functools import cache

from proxy.core.errors import SchemaNotMetError
from proxy.core.events import Reasoning, Repair, Text, ToolCall
from proxy.core.request import Message, Request
from proxy.core.settings import ModelSettings
from proxy.drivers import Capabilities
from proxy.drivers.scripted import Script, ScriptedDriver
from proxy.formats import load_format
from proxy.formats.writing import write_calls
from proxy.runtime.model import LoadedModel


@dataclass
class Outcome:
    calls: list = field(default_factory=list)
    content: str = ""
    reasoning: str = ""
    repairs: list = field(default_factory=list)
    error: str = ""
    finished: object = None
    prompt: str = ""
    """The last job's."""

    @property
    def kinds(self):
        return [repair.kind for repair in self.repairs]


class _Driver(ScriptedDriver):
    def generate(self, job):
        self.prompt = bytes(job.tokens).decode(errors="replace")
        return super().generate(job)


@cache
def _model(format, upstream):
    driver = _Driver()
    driver.info = replace(driver.info, capabilities=Capabilities(guides_tokens=not upstream))
    return LoadedModel(driver, ModelSettings(), load_format(format))


def spelled(format, script):
    """A script is text, a call as a name and arguments, or a list of those."""
    if isinstance(script, tuple):
        script = [script]
    return write_calls(load_format(format), script) if isinstance(script, list) else script


def run(first, second=None, *, format="hermes", upstream=False, finish="stop", **fields):
    """`second` is what the model writes once it has been told something."""
    model = _model(format, upstream)
    model.driver.script = Script(spelled(format, first), spelled(format, second), finish)
    request = Request(**{"messages": (Message("user", "Hello."),), "max_tokens": 3000} | fields)
    events, outcome = [], Outcome()

    async def collect():
        async for batch in model.chat(model.prepare(request)).run():
            events.extend(batch)

    try:
        asyncio.run(collect())
        outcome.finished = events[-1]
    except SchemaNotMetError as error:
        outcome.error = str(error)
    outcome.calls = [(e.name, e.arguments) for e in events if isinstance(e, ToolCall)]
    outcome.content = "".join(e.text for e in events if isinstance(e, Text))
    outcome.reasoning = "".join(e.text for e in events if isinstance(e, Reasoning))
    outcome.repairs = [e for e in events if isinstance(e, Repair)]
    outcome.prompt = model.driver.prompt
    return outcome
