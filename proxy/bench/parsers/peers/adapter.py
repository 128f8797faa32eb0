"""vLLM's or SGLang's own parsers behind the adapter protocol: adapter.py vllm|sglang.

It runs in their environment, so it imports nothing of ours.
"""

import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

Json = dict[str, Any]

_SUFFIX = ":opensource"


class Tokenizer:
    """One id for each marker and for each piece of text."""

    def __init__(self, case: Json) -> None:
        suffixed = _SUFFIX in case["prompt_end"] + case["output"]  # a vocabulary has one spelling
        markers = [marker for marker in case["markers"] if (_SUFFIX in marker) == suffixed]
        self._markers = re.compile(f"({'|'.join(map(re.escape, markers)) or '(?!)'})")
        self._ids = {text: index for index, text in enumerate([*markers, "<think>", "</think>"], 1)}
        self._texts = {index: text for text, index in self._ids.items()}
        self.all_special_tokens, self.all_special_ids = list(self._ids), list(self._texts)
        self.init_kwargs = {"token_suffix": _SUFFIX} if suffixed else {}

    def get_vocab(self) -> dict[str, int]:
        return self._ids

    def convert_tokens_to_ids(self, text: Any) -> Any:
        if isinstance(text, list):
            return [self.convert_tokens_to_ids(each) for each in text]
        if text not in self._ids:
            self._ids[text] = len(self._texts) + 10
            self._texts[self._ids[text]] = text
        return self._ids[text]

    def encode(self, text: str, **_: Any) -> list[int]:
        return [self.convert_tokens_to_ids(part) for part in self._markers.split(text) if part]

    def decode(self, ids: Any, **_: Any) -> str:
        return "".join(self._texts.get(id, "") for id in ([ids] if isinstance(ids, int) else ids))


class Result:
    """A client's view: call deltas are joined by their index."""

    def __init__(self) -> None:
        self.content: list[str] = []
        self.reasoning: list[str] = []
        self.calls: dict[int, tuple[list[str], list[str]]] = {}

    def add(self, content: str | None, reasoning: str | None, calls: Iterable[Any] = ()) -> None:
        self.content.append(content or "")
        self.reasoning.append(reasoning or "")
        for index, name, arguments in calls:
            names, parts = self.calls.setdefault(index, ([], []))
            names.append(name or "")
            parts.append(arguments or "")

    def as_json(self) -> Json:
        calls = [
            {"name": "".join(n), "arguments": "".join(a) or "{}"} for n, a in self.calls.values()
        ]
        return {
            "content": "".join(self.content),
            "reasoning": "".join(self.reasoning),
            "tool_calls": calls,
        }


def _thinks(case: Json) -> bool:
    return bool(
        case["in_reasoning"]
        or re.search(r"(?i)think|thought|analysis|inner_|to=self", case["output"])
    )


def _request(module: str, case: Json) -> Any:
    thinking = dict.fromkeys(("enable_thinking", "thinking"), _thinks(case))
    return import_module(module).ChatCompletionRequest(
        model="model",
        messages=[{"role": "user", "content": "Hello."}],
        chat_template_kwargs=case["template_kwargs"] | thinking,
        stream=case["chunks"] is not None,
        **({"tools": case["tools"], "tool_choice": "auto"} if case["tools"] else {}),
    )


def vllm(case: Json, tool: str, reasoning: str | None) -> Callable[[Result], None]:
    harmony, tokenizer = tool == "openai", Tokenizer(case)
    request = _request("vllm.entrypoints.openai.chat_completion.protocol", case)
    manager = import_module("vllm.parser.parser_manager").ParserManager
    if reasoning in ("qwen3", "mistral") and not _thinks(case):
        reasoning = None
    kind = manager.get_parser(tool, reasoning, enable_auto_tools=True, is_harmony=harmony)
    spare, parser = (
        kind(tokenizer, request.tools, chat_template_kwargs=request.chat_template_kwargs)
        for _ in range(2)
    )
    encode: Callable[[str], list[int]] = tokenizer.encode
    if harmony:
        encoding = import_module("vllm.entrypoints.openai.parser.harmony_utils").get_encoding()
        encode = lambda text: encoding.encode(text, allowed_special="all")  # noqa: E731
    else:
        request = spare.adjust_request(request)
    prompt, chunks = encode(case["prompt_end"]), case["chunks"]
    ending = ("<|call|>" if " to=" in case["output"] else "<|return|>") if harmony else "<stop>"
    stop = encode(ending) if case["finish"] == "stop" else []
    pieces = [(chunk, encode(chunk)) for chunk in chunks or ()] + [("", stop)]

    def run(result: Result) -> None:
        if chunks is None:
            parser.set_prompt_token_ids(prompt)
            ids = encode(case["output"]) + stop
            thought, content, calls = parser.parse(
                case["output"], request, enable_auto_tools=True, model_output_token_ids=ids
            )
            return result.add(
                content, thought, ((i, c.name, c.arguments) for i, c in enumerate(calls or ()))
            )
        for number, (text, ids) in enumerate(pieces, 1):
            if delta := parser.parse_delta(
                text, ids, request, prompt_token_ids=prompt, finished=number == len(pieces)
            ):
                calls = (
                    (c.index, c.function.name, c.function.arguments)
                    for c in delta.tool_calls
                    if c.function
                )
                result.add(delta.content, delta.reasoning, calls)

    return run


def sglang(case: Json, tool: str, reasoning: str | None) -> Callable[[Result], None]:
    tokenizer, request = (
        Tokenizer(case),
        _request("sglang.srt.entrypoints.openai.protocol", case),
    )
    streams = case["chunks"] is not None
    thinker = reasoning and import_module("sglang.srt.parser.reasoning_parser").ReasoningParser(
        reasoning,
        True,
        case["in_reasoning"],
        request,
        tokenizer=tokenizer,
        tool_call_parser_active=bool(request.tools),
    )
    parser = import_module("sglang.srt.function_call.function_call_parser").FunctionCallParser(
        request.tools or [], tool, tokenizer=tokenizer
    )
    # Its serving layer sees these tokens, which end a turn and so are not in a case's output.
    ends = {
        "gpt-oss": (" to=", "<|call|>"),
        "apertus2509": ("<|tools_prefix|>", "<|tools_suffix|>"),
    }
    sign, end = ends.get(tool, ("", ""))
    pieces = ["<|message_model|>"] * tool.startswith("inkling") + (
        case["chunks"] if streams else [case["output"]]
    )
    pieces += [end] * (
        sign in case["output"] and end not in case["output"] and case["finish"] == "stop"
    )

    def whole(result: Result) -> None:
        thought, text = (
            thinker.parse_non_stream("".join(pieces)) if thinker else ("", "".join(pieces))
        )
        calls = []
        if request.tools and parser.has_tool_call(text or ""):
            text, calls = parser.parse_non_stream(text)
        result.add(text, thought, ((i, c.name, c.parameters) for i, c in enumerate(calls)))

    def streamed(result: Result) -> None:
        for piece in [*pieces, None]:
            thought, text = "", piece
            if thinker:
                thought, text = (
                    thinker.parse_stream_end()
                    if piece is None
                    else thinker.parse_stream_chunk(piece)
                )
            result.add("", thought)
            for content, calls in parser.parse_stream_segments(text or "", finished=piece is None):
                result.add(content, "", ((c.tool_index, c.name, c.parameters) for c in calls))
        _send_the_rest(parser.detector, result)

    return streamed if streams else whole


def _send_the_rest(detector: Any, result: Result) -> None:
    """What SGLang's serving layer does with the last call's arguments at the end of a stream."""
    known, sent = (
        getattr(detector, "prev_tool_call_arr", []),
        getattr(detector, "streamed_args_for_tool", []),
    )
    last = len(known) - 1
    if 0 <= last < len(sent) and last not in getattr(detector, "incomplete_tool_call_indices", ()):
        arguments = known[last].get("arguments", {})
        text = (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
        if text.startswith(sent[last]) and text != sent[last]:
            result.add("", "", [(last, "", text[len(sent[last]) :])])


def main(peer: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the peers log to standard output
    os.environ.update(HF_HUB_OFFLINE="1", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")
    names = json.loads(Path(__file__).with_name("parsers.json").read_text())[peer]
    for case in map(json.loads, sys.stdin):
        answer: Json = {"unsupported": True}
        if chosen := names.get(case["template"]) or names.get(case["format"]):
            try:
                run, result = {"vllm": vllm, "sglang": sglang}[peer](case, *chosen), Result()
            except ImportError:
                raise
            except Exception as error:  # our stand-in tokenizer is at fault, not their parser
                answer["cause"] = repr(error)
            else:
                began = time.process_time()
                try:
                    run(result)
                    answer = {"seconds": time.process_time() - began} | result.as_json()
                except Exception as error:
                    answer = {"error": repr(error)[:200]}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
