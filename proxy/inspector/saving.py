"""A trace as a case for `bench parsers`."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from proxy.cases.case import Case
from proxy.core.tools import read_tools
from proxy.formats import Format, builtin_formats, format_from_text
from proxy.inspector.trace import Texts
from proxy.parsing import PROMPT_END
from proxy.runtime.model import LoadedModel
from proxy.support.files import read_text

_format = cache(format_from_text)


@dataclass(frozen=True)
class CaseWriter:
    """Writes the cases of one model. It is plain data, so that it can outlast the model's process.

    A format that is not built in has its `grammar`, which goes into the case so that it runs anywhere.
    """

    name: str
    grammar: str | None

    @staticmethod
    def of(model: LoadedModel) -> "CaseWriter":
        """The grammar file is read at once, while it is still the one that the server has loaded."""
        name = model.format.name
        if builtin_formats().get(name) is model.format:
            return CaseWriter(name, None)
        return CaseWriter(
            name, model.detection.source or read_text(Path(model.settings.format or ""))
        )

    @property
    def format(self) -> Format:
        return _format(self.name, self.grammar) if self.grammar else builtin_formats()[self.name]

    def text(self, id: str, texts: Texts, tools: str, *, ended: bool) -> str:
        """The case as indented JSON. `tools` is JSON too, and `ended` says that the model stopped.

        A case tests the parser alone, so it expects what the parser gives without the turn around it.
        """
        prompt_end = texts.prompt[-PROMPT_END:]
        case = Case(
            id,
            self.format,
            read_tools(json.loads(tools)),
            texts.output,
            prompt_end,
            "stop" if ended else "length",
        )
        parsed = case.parse()
        calls = [{"name": call.name, "arguments": call.arguments} for call in parsed.calls]
        fields = {
            "id": id,
            "kind": "saved",
            "output": case.output,
            "expect": {
                "content": parsed.content,
                "reasoning": parsed.reasoning,
                "tool_calls": calls,
            },
            "finish": case.finish,
            "prompt_end": prompt_end,
            **(
                {"format": f"{self.name}.lark", "grammar": self.grammar}
                if self.grammar
                else {"format": self.name}
            ),
            "tools": [{"type": "function", "function": tool.definition} for tool in case.tools],
        }
        return json.dumps(fields, indent=2, ensure_ascii=False)
