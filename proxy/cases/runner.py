"""Cases run through the whole turn, under the constraint, on the scripted model."""

import asyncio

from proxy.cases.case import Case, Parsed
from proxy.core.errors import RequestError
from proxy.core.request import Message, Request, ToolChoice
from proxy.core.settings import ModelSettings
from proxy.drivers.scripted import Script, ScriptedDriver
from proxy.formats import Format
from proxy.runtime.model import LoadedModel

_SPARE_TOKENS = 2000
"""Room in the token limit for what the constraint adds to a script, such as forced keys."""


class CaseRunner:
    """Runs cases on one scripted driver, with a `LoadedModel` on it for each format that it has met.

    The driver holds the script of a single case, so cases run one at a time. `run` starts an event
    loop on the caller's thread, which must not have one running already.
    """

    def __init__(self) -> None:
        self._driver = ScriptedDriver()
        self._models: dict[Format, LoadedModel] = {}

    def run(self, case: Case, tool_choice: ToolChoice | None = None) -> Parsed:
        """If the server would refuse the request, the result has the reason as its `error`."""
        try:
            return asyncio.run(self._turn(case, tool_choice or case.tool_choice))
        except RequestError as error:
            return Parsed(case, "", "", [], [], str(error))

    async def _turn(self, case: Case, tool_choice: ToolChoice) -> Parsed:
        if case.format not in self._models:
            self._models[case.format] = LoadedModel(self._driver, ModelSettings(), case.format)
        model = self._models[case.format]
        self._driver.script = Script(case.output, case.second_choice, case.finish)
        request = Request(
            (Message("user", "Hello."),),
            case.tools,
            tool_choice=tool_choice,
            parallel_calls=case.parallel_tool_calls,
            template_kwargs={"prompt_end": case.prompt_end},
            max_tokens=4 * len(case.output + (case.second_choice or "")) + _SPARE_TOKENS,
        )
        turn = model.chat(model.prepare(request)).run()
        return Parsed.of(case, [event async for events in turn for event in events])
