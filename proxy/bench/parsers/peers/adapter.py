"""vLLM's or SGLang's own parsers behind the adapter protocol: adapter.py vllm|sglang.

It runs in their environment, so it imports nothing of ours. Each peer's parsers are called as its
server calls them, but with a stand-in tokenizer. docs/benchmarks.md describes the protocol, and
parsers.json says which of a peer's parsers belong to each format.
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
"""Some of Hunyuan's checkpoints end each marker in this."""


class Tokenizer:
    """A stand-in for a Hugging Face tokenizer, made for one case.

    Each marker is a special token. Any other piece of text gets a new id when it is first seen.
    `_ids` and `_texts` are always each other's inverse.
    """

    def __init__(self, case: Json) -> None:
        # A real vocabulary has the markers with the suffix or without it, and never both.
        suffixed = _SUFFIX in case["prompt_end"] + case["output"]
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
    """The deltas of one parse, collected as a client would.

    `calls` holds the pieces of each call's name and of its arguments, by the call's index.
    """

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


def _has_reasoning(case: Json) -> bool:
    """A guess at whether thinking was switched on, which the peers' parsers need to be told."""
    return bool(
        case["in_reasoning"]
        or re.search(r"(?i)think|thought|analysis|inner_|to=self", case["output"])
    )


def _request(module: str, case: Json) -> Any:
    thinking = dict.fromkeys(("enable_thinking", "thinking"), _has_reasoning(case))
    return import_module(module).ChatCompletionRequest(
        model="model",
        messages=[{"role": "user", "content": "Hello."}],
        chat_template_kwargs=case["template_kwargs"] | thinking,
        stream=case["chunks"] is not None,
        **({"tools": case["tools"], "tool_choice": "auto"} if case["tools"] else {}),
    )


def vllm(case: Json, tool: str, reasoning: str | None) -> Callable[[Result], None]:
    """Set up the tool and reasoning parsers of these names. Only the returned function is timed."""
    harmony, tokenizer = tool == "openai", Tokenizer(case)
    request = _request("vllm.entrypoints.openai.chat_completion.protocol", case)
    manager = import_module("vllm.parser.parser_manager").ParserManager
    if reasoning in ("qwen3", "mistral") and not _has_reasoning(case):
        reasoning = None
    parser_class = manager.get_parser(tool, reasoning, enable_auto_tools=True, is_harmony=harmony)
    request_adjuster, parser = (
        parser_class(tokenizer, request.tools, chat_template_kwargs=request.chat_template_kwargs)
        for _ in range(2)
    )
    encode: Callable[[str], list[int]] = tokenizer.encode
    if harmony:
        encoding = import_module("vllm.entrypoints.openai.parser.harmony_utils").get_encoding()
        encode = lambda text: encoding.encode(text, allowed_special="all")  # noqa: E731
    else:
        request = request_adjuster.adjust_request(request)
    prompt, chunks = encode(case["prompt_end"]), case["chunks"]
    ending = ("<|call|>" if " to=" in case["output"] else "<|return|>") if harmony else "<stop>"
    stop = encode(ending) if case["finish"] == "stop" else []
    pieces = [(chunk, encode(chunk)) for chunk in chunks or ()] + [("", stop)]

    def run(result: Result) -> None:
        if chunks is None:
            parser.set_prompt_token_ids(prompt)
            ids = encode(case["output"]) + stop
            reasoning_text, content, calls = parser.parse(
                case["output"], request, enable_auto_tools=True, model_output_token_ids=ids
            )
            return result.add(
                content,
                reasoning_text,
                ((i, c.name, c.arguments) for i, c in enumerate(calls or ())),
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
    """The same for SGLang, whose reasoning parser runs first and hands the rest of the text on."""
    tokenizer = Tokenizer(case)
    request = _request("sglang.srt.entrypoints.openai.protocol", case)
    streams = case["chunks"] is not None
    module = "sglang.srt.parser.reasoning_parser"
    reasoning_parser = reasoning and import_module(module).ReasoningParser(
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
    # A case's output has no stop token, but these two parsers expect to see the one that ends a
    # call. Each entry is the text that shows a call, and that token.
    ends = {
        "gpt-oss": (" to=", "<|call|>"),
        "apertus2509": ("<|tools_prefix|>", "<|tools_suffix|>"),
    }
    call_marker, end = ends.get(tool, ("", ""))
    pieces = ["<|message_model|>"] if tool.startswith("inkling") else []
    pieces += case["chunks"] if streams else [case["output"]]
    if call_marker in case["output"] and end not in case["output"] and case["finish"] == "stop":
        pieces.append(end)

    def whole(result: Result) -> None:
        reasoning_text, text = (
            reasoning_parser.parse_non_stream("".join(pieces))
            if reasoning_parser
            else ("", "".join(pieces))
        )
        calls = []
        if request.tools and parser.has_tool_call(text or ""):
            text, calls = parser.parse_non_stream(text)
        result.add(text, reasoning_text, ((i, c.name, c.parameters) for i, c in enumerate(calls)))

    def streamed(result: Result) -> None:
        for piece in [*pieces, None]:
            reasoning_text, text = "", piece
            if reasoning_parser:
                reasoning_text, text = (
                    reasoning_parser.parse_stream_end()
                    if piece is None
                    else reasoning_parser.parse_stream_chunk(piece)
                )
            result.add("", reasoning_text)
            for content, calls in parser.parse_stream_segments(text or "", finished=piece is None):
                result.add(content, "", ((c.tool_index, c.name, c.parameters) for c in calls))
        _flush_last_arguments(parser.detector, result)

    return streamed if streams else whole


def _flush_last_arguments(detector: Any, result: Result) -> None:
    """At the end of a stream, SGLang's server sends the rest of the last call's arguments."""
    known = getattr(detector, "prev_tool_call_arr", [])
    sent = getattr(detector, "streamed_args_for_tool", [])
    last = len(known) - 1
    if 0 <= last < len(sent) and last not in getattr(detector, "incomplete_tool_call_indices", ()):
        arguments = known[last].get("arguments", {})
        text = (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
        if text.startswith(sent[last]) and text != sent[last]:
            result.add("", "", [(last, "", text[len(sent[last]) :])])


def _answer(peer: str, case: Json, tool: str, reasoning: str | None) -> Json:
    try:
        parse = {"vllm": vllm, "sglang": sglang}[peer](case, tool, reasoning)
    except ImportError:
        raise
    except Exception as error:  # a failed set-up is blamed on our stand-in tokenizer, not on them
        return {"unsupported": True, "cause": repr(error)}
    result, began = Result(), time.process_time()
    try:
        parse(result)
        return {"seconds": time.process_time() - began} | result.as_json()
    except Exception as error:
        return {"error": repr(error)[:200]}


def main(peer: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the peers log to standard output, which must carry only our answers
    os.environ.update(HF_HUB_OFFLINE="1", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")
    names = json.loads(Path(__file__).with_name("parsers.json").read_text())[peer]
    for case in map(json.loads, sys.stdin):
        chosen = names.get(case["template"]) or names.get(case["format"])
        answer = _answer(peer, case, *chosen) if chosen else {"unsupported": True}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
