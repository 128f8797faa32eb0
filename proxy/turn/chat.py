"""One chat turn. Where the model begins something that must not be sent, the turn goes back to that
place and generates on from there; the cache makes this nearly free."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from proxy.constraint.free_form import violation
from proxy.constraint.plan import Plan, Strayed
from proxy.drivers import Ended, Job, Output, Piece, Started
from proxy.events import Event, FinishReason, Repair, Text, ToolCall
from proxy.parsing.finder import is_attempt
from proxy.parsing.scanner import Scanner
from proxy.turn.context import Prepared, Shared, logged
from proxy.turn.events import Finished, TurnEvent, Usage
from proxy.turn.outlet import Outlet
from proxy.turn.transcript import Transcript
from proxy.vocabulary import Generated

_MAX_RETURNS = 6


@dataclass(frozen=True)
class _Return:
    """Go back to `position` in the text, write `inserted`, and generate on under `plan`."""

    position: int
    plan: Plan[Any]
    reason: Repair
    inserted: str = ""


class Chat:
    def __init__(self, shared: Shared, prepared: Prepared) -> None:
        self.request = request = prepared.request
        self.prompt = prepared.prompt
        self.transcript = Transcript(shared, prepared.prefill)
        self.taken_back: list[str] = []
        self.usage = Usage(prepared.size)
        self._shared = shared
        self._prepared = prepared
        self._tools = {tool.name: tool for tool in request.callable_tools}
        self._outlet = Outlet(request)
        self._plan: Plan[Any] = Plan(
            prepared.constraint,
            required=request.tool_choice == "required" or request.answer_schema is not None,
            no_calls=request.tool_choice == "none" and bool(request.tools),
            reasoning_budget=request.reasoning_budget if shared.format.reasoning.openers else None,
        )
        self._scanner = self._new_scanner()
        self._reason: FinishReason | None = None
        self._return: _Return | None = None
        self._unseen = set(self.prompt.unseen)
        self._reached: tuple[str, ...] = ()
        self._wanted: str | None = None
        self._jobs = self._settled = 0
        self._whole = self._retried = False

    async def run(self) -> AsyncGenerator[list[TurnEvent]]:
        constraint, outlet = self._prepared.constraint, self._outlet
        for note in self.request.notes:
            outlet.put(note)
        for relaxed in constraint.relaxed if constraint else ():
            outlet.put(Repair("relaxed-schema", str(relaxed)))
        if self.transcript.pieces:
            self._pass_on(self._scanner.feed(self.transcript.text))
        while self._reason is None:
            async with aclosing(self._shared.driver.generate(await self._job())) as stream:
                async for outputs in stream:
                    for output in outputs:
                        if not self._interrupted:
                            self._take(output)
                    if self._interrupted:
                        break
                    yield outlet.take()
            if self._return:
                await self._go_back(self._return)
            elif self._wanted:
                await self._bring_in(self._wanted)
        if self._whole and not self._prepared.prefill:
            await self._remember()
        events = outlet.take(last=True)
        ended = "tool_calls" if outlet.calls and self._reason == "stop" else self._reason
        yield [*events, logged(Finished(ended, self.usage, outlet.stops.found))]

    @property
    def _interrupted(self) -> bool:
        return bool(self._reason or self._return or self._wanted)

    @property
    def _room(self) -> int:
        read = len(self.prompt.tokens) + len(self.transcript.aside.tokens)
        most = self._prepared.max_tokens + len(self._prepared.prefill)
        return min(most, self._shared.driver.info.context_size - read) - len(self.transcript.pieces)

    def _new_scanner(self, *, stream: bool = True) -> Scanner:
        streams = stream and self._shared.settings.stream_arguments and not self._plan.no_calls
        return Scanner(
            self._shared.format,
            self.request.tools,
            self.prompt.ending,
            stream_arguments=streams,
            answer_is_data=self.request.answer_schema is not None,
        )

    async def _job(self) -> Job:
        shared, plan, restraint = self._shared, self._plan, None
        read = await self.transcript.as_read()
        if plan != Plan():
            written = await self.transcript.written() if self.transcript.aside.text else read
            restraint = shared.enforcer.restraint(
                plan, lambda: self._new_scanner(stream=False), written
            )
        self._jobs += 1
        return Job(
            self.prompt.tokens + read.tokens,
            self.request.sampling,
            self._room,
            self.request.logprobs,
            guide=None if isinstance(restraint, str) else restraint,
            grammar=restraint if isinstance(restraint, str) else None,
            stops=shared.vocabulary.stops,
            markers=shared.format.tags,
            landmarks=shared.landmarks if self._unseen else frozenset(),
        )

    def _take(self, output: Output) -> None:
        if isinstance(output, Piece):
            self._take_piece(output)
        elif isinstance(output, Ended):
            self._take_end(output)
        elif isinstance(output, Started) and self._jobs == 1:
            self.usage.cached_tokens, self.usage.diverged_at = output.cached, output.known

    def _take_piece(self, piece: Piece) -> None:
        scanner, outlet, usage = self._scanner, self._outlet, self.usage
        if isinstance(strayed := piece.overruled, Strayed):
            if strayed.position >= self._settled and not outlet.streaming_call:
                why = Repair("regenerated", "an undeclared key led to a call that could not end")
                self._return = _Return(strayed.position, replace(self._plan, closed=True), why)
                return
        self.transcript.pieces.append(piece)
        usage.completion_tokens += 1
        usage.reasoning_tokens += scanner.thinking
        if piece.logprob is not None:
            outlet.waiting_scores += self._shared.scored(piece)
        if piece.overruled:
            outlet.put(piece.overruled)
        self._pass_on(scanner.feed(piece.text))
        if self._return:
            return
        call = opening.call if (opening := scanner.opening) else None
        if outlet.stops.found or (call and self.request.one_call and outlet.calls):
            self._reason = "stop"
        elif call and call.name in self._unseen:
            self._wanted = call.name
        elif self._shared.driver.info.remote:
            self._keep_reasoning_budget()

    def _keep_reasoning_budget(self) -> None:
        """For an upstream, which has no guide to do that."""
        scanner, budget = self._scanner, self._plan.reasoning_budget
        spent = budget is not None and self.usage.reasoning_tokens >= budget
        if spent and scanner.thinking and not scanner.in_draft:
            why = Repair("regenerated", "the reasoning was closed at its budget")
            plan = replace(self._plan, reasoning_budget=0)
            closer = self._shared.format.reasoning.closers[0]
            self._return = _Return(scanner.source.size, plan, why, closer)

    def _take_end(self, ended: Ended) -> None:
        scanner, outlet = self._scanner, self._outlet
        self.usage.passes += ended.passes
        if ended.counted and self._jobs == 1:
            self.usage.cached_tokens, self.usage.completion_tokens = ended.counted
            self.usage.diverged_at = self.usage.cached_tokens
        self._pass_on(scanner.finish(ended.reason))
        if self._return is None and scanner.call_starts and not outlet.has_answer:
            why = Repair("regenerated", "an empty list was all that the model wrote")
            self._return = self._without_calls(scanner.call_starts[0], why)
        if self._return is None:
            self._reason = "stop" if outlet.stops.found else ended.reason
            self._whole = not outlet.stops.found

    def _pass_on(self, events: list[Event]) -> None:
        """Send the events, unless they show that the turn must go back."""
        scanner = self._scanner
        attempts = [event for event in events if is_attempt(event)]
        before = len(scanner.call_starts) - len(attempts)
        if self._plan.no_calls and (attempts or scanner.opening):
            start = scanner.call_starts[before] if attempts else scanner.opening.start  # type: ignore[union-attr]
            why = Repair("regenerated", "the model began a call, and none is allowed")
            self._return = self._without_calls(start, why)
            return
        faults = {}
        for index, attempt in enumerate(attempts, before):
            if fault := self._fault(attempt):
                start = scanner.call_starts[index]
                sent = start in scanner.call_starts[:before] or self._outlet.streaming_call
                if self._plan.constraint and not sent and not self._retried:
                    self._retried = True
                    plan = replace(self._plan, required=True, reasoning_budget=0, closed=True)
                    self._return = _Return(start, plan, Repair("regenerated", fault))
                    return
                faults[id(attempt)] = fault
        for event in events:
            if isinstance(event, ToolCall) and id(event) in faults:
                self._outlet.put(Repair("invalid-call", faults[id(event)]))
            self._outlet.put(event)
        if attempts:
            self._settled = scanner.source.position

    def _fault(self, attempt: Event) -> str | None:
        if not isinstance(attempt, ToolCall):
            broken = isinstance(attempt, Repair) and attempt.kind == "unparseable-call"
            return "the call could not be read" if broken else None
        if attempt.name not in self._tools:
            return f"{attempt.name!r} is not a declared tool"
        why = violation(self._tools[attempt.name], attempt.arguments)
        return why and f"the call to {attempt.name!r} does not fit its schema at {why[:200]}"

    def _without_calls(self, start: int, why: Repair) -> _Return:
        constraint = self._plan.constraint
        if constraint and constraint.demand.answer:
            constraint = self._shared.enforcer.compile(replace(constraint.demand, tools=()))
        else:
            constraint = None
        initial = self._scanner.source.slice(start, start + 1)
        plan = Plan(constraint, bool(constraint), True, self._plan.reasoning_budget, initial)
        return _Return(start, plan, why)

    async def _go_back(self, back: _Return) -> None:
        transcript, outlet = self.transcript, self._outlet
        self._return, self._plan = None, back.plan
        self.taken_back.append(transcript.text[back.position :])
        dropped = await transcript.cut(back.position, back.inserted)
        scores = sum(len(self._shared.scored(piece)) for piece in dropped)
        del outlet.waiting_scores[max(0, len(outlet.waiting_scores) - scores) :]
        self.usage.completion_tokens = max(0, len(transcript.pieces) - len(self._prepared.prefill))
        outlet.put(back.reason)
        outlet.begin_again()
        self._scanner = self._new_scanner()
        events = self._scanner.feed(transcript.text)
        if self._room <= 0 or len(self.taken_back) > _MAX_RETURNS:
            self._reason = "length" if self._room <= 0 else "stop"
            events += self._scanner.finish("length")
        for event in events:
            if not isinstance(event, Repair):
                outlet.put(event)
        if self._reason and not outlet.has_answer:
            outlet.put(Text(self.taken_back[-1]))

    async def _bring_in(self, name: str) -> None:
        """Show the model a tool's definition, if there is room. The call that has begun goes on."""
        prompter, transcript = self._shared.prompter, self.transcript
        self._wanted, prompt, aside = None, self.prompt, transcript.aside
        self._unseen.remove(name)
        if closer := self._scanner.reasoning_closer:
            tool = next(tool for tool in self.request.tools if tool.name == name)
            await transcript.add_aside(closer, await asyncio.to_thread(prompter.definition, tool))
        else:
            self._reached += (name,)
            self.prompt = await asyncio.to_thread(prompter.render, self.request, self._reached)
        if self._room <= 0:
            self.prompt, transcript.aside = prompt, aside
        self.usage.prompt_tokens += len(self.prompt.tokens) - len(prompt.tokens)
        self.usage.prompt_tokens += len(transcript.aside.tokens) - len(aside.tokens)
        if self._room <= 0:
            self._take_end(Ended("length", 0))
            if self._return:
                await self._go_back(self._return)

    async def _remember(self) -> None:
        pieces = self.transcript.pieces
        ends_in_text = bool(pieces and pieces[-1].text) and not self._outlet.was_cut
        if self._reason == "stop" or ends_in_text:
            read = await self.transcript.as_read()
            if read.tokens and "\ufffd" not in read.text:
                self._shared.prompter.recall.remember(
                    self.request,
                    self.prompt.template_text,
                    Generated(read.text, tuple(read.tokens)),
                    self.transcript.text,
                )
