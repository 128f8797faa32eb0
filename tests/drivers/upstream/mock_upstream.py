"""vLLM, SGLang and llama-server as their sources describe them, around scripted text."""

import asyncio
import json
import time
from functools import cache

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse

from proxy.prompt.template.sandbox import CHATML
from tests.scripted import END, vocabulary

THINK, THOUGHT = "<think>", "</think>"
WORDS = vocabulary(["<s>", "<tool_call>", "</tool_call>", "<|hidden|>", THINK, THOUGHT])
BOS = WORDS.controls["<s>"]
DIE, STALL = object(), object()
CONTEXT = 4096


@cache
def split(text):
    """Kept, since this tokeniser is far slower than a real one."""
    return WORDS.tokenize(text, False)


def _refusal(message, status=400):
    return JSONResponse({"error": {"message": message}}, status)


class MockUpstream:
    """A script is a list of texts, which may end in DIE or STALL; or a status and an error.

    `flags` are SGLang's. `router` gives llama-server's models and their states.
    """

    def __init__(self, kind, *scripts, key=None, flags=None, router=None):
        self.bodies, self.running, self.scripts = [], 0, list(scripts)
        self.pause, self.stalled, self.tokenizes = 0, 0, True
        self.tokenized = []
        self.router, self.autoloads = router, True
        self.template = "{{ bos_token }}" + CHATML
        self.app = app = FastAPI()
        self._kind = kind
        self._llama = llama = kind == "llama-server"
        self._flags = {"model_path": "owner/m", "sampling_defaults": "model"} | (flags or {})
        self._longest = min(CONTEXT, self._flags.get("max_total_num_tokens", CONTEXT))
        if self._flags.get("speculative_algorithm") == "EAGLE":
            self._longest -= self._flags["speculative_num_draft_tokens"]

        @app.get("/v1/models")
        async def models(request: Request):
            if key and request.headers.get("authorization") != f"Bearer {key}":
                return JSONResponse({"error": "Unauthorized"}, 401)
            return {"data": self._cards()}

        @app.get({"llama-server": "/props", "vllm": "/tokenizer_info"}.get(kind, "/unused"))
        async def described(model: str = ""):
            if router and not model:
                return {"role": "router", "default_generation_settings": {"n_ctx": 0}}
            size = {"default_generation_settings": {"n_ctx": CONTEXT}} if llama else {}
            return (
                self._unrouted(model) or {"chat_template": self.template, "eos_token": END} | size
            )

        @app.get("/server_info" if kind == "sglang" else "/unused")
        async def server_info():
            return self._flags | {"max_req_input_len": self._longest - 6}

        @app.get("/api/version")
        async def version():
            return {"version": "1"} if kind == "library" else {}

        @app.post("/tokenize")
        async def tokenize(body: dict, request: Request):
            if not self.tokenizes:
                self.stalled += 1
                await request.receive()  # until the proxy hangs up
            marked = (
                body.get("add_special", False) if llama else body.get("add_special_tokens", True)
            )
            self.tokenized.append(body["content" if llama else "prompt"])
            tokens = [BOS] * marked + split(self.tokenized[-1])
            return self._unrouted(body.get("model")) or {"tokens": tokens}

        @app.post("/detokenize")
        async def detokenize(body: dict):
            field = {"llama-server": "content", "vllm": "prompt", "sglang": "text"}[kind]
            return self._unrouted(body.get("model")) or {field: self.spelled(body["tokens"])}

        @app.post("/completion" if llama else "/v1/completions")
        async def complete(body: dict):
            return self._unrouted(body.get("model")) or self._too_long(body) or self._complete(body)

    @staticmethod
    def spelled(tokens):
        return b"".join(WORDS.pieces[token] for token in tokens).decode()

    def _cards(self):
        if self.router:
            return [
                {
                    "id": id,
                    "aliases": [id.upper()],
                    "owned_by": "llamacpp",
                    "status": {"value": is_},
                }
                | ({"meta": {"n_vocab": len(WORDS.pieces)}} if is_ == "loaded" else {})
                for id, is_ in self.router.items()
            ]
        owner, size = ("llamacpp", None) if self._llama else (self._kind, CONTEXT)
        return [{"id": "m", "owned_by": owner, "root": "owner/m", "max_model_len": size}]

    def _unrouted(self, name):
        """A router's refusal, or nothing once it has loaded the model."""
        if not self.router:
            return None
        if not name:
            return _refusal("model name is missing from the request")
        if self.router.get(name.lower()) not in ("loaded", "unloaded"):
            return _refusal(f"model '{name}' not found")
        if self.router[name.lower()] == "unloaded" and not self.autoloads:
            return _refusal("model is not loaded")
        self.router[name.lower()] = "loaded"
        return None

    def _too_long(self, body):
        """Only SGLang refuses a limit on the answer that it has no room for. The others lower it."""
        answer = max(body["max_tokens"], 6) if self._kind == "sglang" else 0
        if len(body["prompt"]) + answer > self._longest:
            return _refusal(f"This model's maximum context length is {self._longest} tokens.")
        return None

    def _complete(self, body):
        self.bodies.append(body)
        script = self.scripts.pop(0) if len(self.scripts) > 1 else self.scripts[0]
        if isinstance(script, tuple):
            return _refusal(script[1], script[0])
        return StreamingResponse(self._stream(script, body), media_type="text/event-stream")

    async def _stream(self, script, body):
        kept = (
            body.get("preserved_tokens", ())
            if self._llama or body.get("skip_special_tokens", True)
            else WORDS.controls
        )
        self.running += 1
        try:
            began = time.perf_counter()
            for number, text in enumerate(script):
                await asyncio.sleep(began + number * self.pause - time.perf_counter())
                if text is DIE:
                    return
                if text is STALL:
                    self.stalled += 1
                    await asyncio.sleep(600)
                for control in WORDS.controls.keys() - set(kept):
                    text = text.replace(control, "")
                yield self._frame({"content": text}, {"choices": [{"text": text}]})
            end = {
                "stop": True,
                "stop_type": "eos",
                "tokens_predicted": 9,
                "timings": {"cache_n": 5},
            }
            yield self._frame(end, {"choices": [{"text": "", "finish_reason": "stop"}]})
            if not self._llama:
                usage = {"completion_tokens": 9, "prompt_tokens_details": {"cached_tokens": 5}}
                yield self._frame(None, {"choices": [], "usage": usage}) + "data: [DONE]\n\n"
        finally:
            self.running -= 1

    def _frame(self, llama, others):
        return f"data: {json.dumps(llama if self._llama else others)}\n\n"
