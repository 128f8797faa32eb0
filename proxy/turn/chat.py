"""One chat turn: generate until a step is due, carry it out, and go on.

A turn may take several jobs of the driver. Each rewind or note ends the running job, and the next one
has the prompt and the turn so far as its tokens. That is cheap, since most of them are in the KV cache.

In this package, "prefill" is the start of the answer where the request supplies one. It is not the
engine's phase of that name.
"""

import asyncio
from bisect import bisect_left
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from itertools import accumulate
from typing import TypeVar

from proxy.constraint.grammar.matcher import Matcher
from proxy.constraint.guide import BUDGET_SENTENCE, Guide, TurnPrefix
from proxy.core.events import Event, FinishReason, Repair, RepairKind
from proxy.core.request import Message
from proxy.core.vocabulary import Generated
from proxy.drivers import Ended, Job, JobProgress, Output, Piece, Prefetch, Started
from proxy.parsing import AnswerReader, Scanner, SpanScanner
from proxy.turn.context import Prepared, TurnModel, logged, logprob_events
from proxy.turn.emitter import EventEmitter
from proxy.turn.events import Durations, Finished, TokenLogprob, TurnEvent, Usage
from proxy.turn.jobs import Stopwatch
from proxy.turn.policy.steering import Steering
from proxy.turn.policy.steps import Finish, Inject, Rewind, Step, Steps
from proxy.turn.review import Reviewer, TurnReader
from proxy.turn.trace import Place, TurnRecord
from proxy.turn.transcript import Transcript

_Scanner = TypeVar("_Scanner", bound=Scanner)


class Chat:
    """Runs one turn, and owns its prompt, its transcript and its usage.

    The reviewer says which steps are due, and only this class carries them out. `prompt` is always
    the request rendered with `_defined_tools` and `_notes` at the end of its last message. Whatever
    is injected into the turn itself belongs to `transcript`. `record` says what happened on the
    way, for the inspector.

    A worker thread may construct a chat. From `run` on it is used only on the event loop, and hands
    rendering, tokenizing and the compiling of grammars to worker threads.
    """

    def __init__(self, model: TurnModel, prepared: Prepared) -> None:
        self.prepared = prepared
        self.request = request = prepared.request
        self.prompt = prepared.prompt
        self.transcript = transcript = Transcript(model, prepared.prefill)
        self.record = TurnRecord(lambda: transcript.text)
        self.usage = Usage(prepared.size)
        self._model = model
        self.info = model.driver.info
        guided, settings = self.info.capabilities.guides_tokens, model.settings
        self._steering = Steering(
            request, model.format, guided, settings.constrain, self.prompt.ending
        )
        self._emitter = EventEmitter(request, self._prefill_events(), self.record)
        # What has been streamed cannot be taken back, so a call that may be ruled out is sent whole.
        may_call_any = request.tool_choice != "none" and request.allowed_tools is None
        self._streams_arguments = settings.stream_arguments and may_call_any
        self._reviewer = Reviewer(
            self._steering, self._new_reader(), transcript, self._emitter, settings.loop_limit
        )
        self._removed: dict[Rewind, list[Piece]] = {}
        self._undefined_tools = set(self.prompt.unseen)
        """The tools whose definitions are to be injected when the model begins to call them."""
        self._defined_tools: tuple[str, ...] = ()
        self._notes: tuple[str, ...] = ()
        self._job_count = self._rewind_count = self._passes_of_earlier_jobs = 0

    @property
    def scanner(self) -> SpanScanner:
        """The parser that has read the transcript as it now stands."""
        return self._reviewer.reader.scanner

    async def run(self) -> AsyncGenerator[list[TurnEvent]]:
        """The turn's events, in batches as the driver gives its outputs. The last is `Finished`."""
        self._report_request()
        stopwatch = Stopwatch(self.info.capabilities)
        if self.request.max_tokens == 0:
            yield await self._warm_cache()
            return
        prefill = self.transcript.text
        steps = self._reviewer.review(self._reviewer.reader.replay(prefill, len(prefill)))
        while not (finish := _final_step(steps)):
            if steps:
                steps = await self._carry_out(steps[0]) or steps[1:]
            elif self._tokens_left <= 0 or (job := await self._next_job()).max_tokens <= 0:
                steps = (Finish("length", flush=True),)
            else:
                async with aclosing(self._model.driver.generate(job)) as stream:
                    async for outputs in stream:
                        stopwatch.observe(outputs)
                        if steps := self._on_outputs(outputs):
                            break
                        yield self._emitter.take()
        yield await self._finish(finish, stopwatch.read())

    async def _warm_cache(self) -> list[TurnEvent]:
        """Evaluate the prompt. Not every driver can stop there, so one token is sampled and dropped."""
        job = replace(await self._next_job(), max_tokens=1, guide=None)
        async with aclosing(self._model.driver.generate(job)) as stream:
            async for outputs in stream:
                for output in outputs:
                    self._on_status(output)
        self.usage.completion_tokens = 0
        return [*self._emitter.take(last=True), logged(Finished("length", self.usage))]

    def _report_request(self) -> None:
        """Report what was left out of the request, and which of its rules cannot be checked."""
        for note in (*self.request.notes, *self.prepared.unchecked):
            self._emitter.report(note)

    def _prefill_events(self) -> list[Event]:
        if not self.prepared.prefill:
            return []
        scanner = self._new_scanner()
        return scanner.feed(self.transcript.text) + scanner.finish("length")

    def _new_scanner(self) -> Scanner:
        return self._new(Scanner)

    def _new(self, kind: type[_Scanner], *, stream_arguments: bool = False) -> _Scanner:
        return kind(
            self._model.format,
            self.request.tools,
            self.prompt.ending,
            stream_arguments=stream_arguments,
            answer_is_data=self.request.demanded_answer is not None,
        )

    def _new_reader(self) -> TurnReader:
        model, wanted = self._model, self.request.demanded_answer
        scanner = self._new(SpanScanner, stream_arguments=self._streams_arguments)
        answer = AnswerReader(scanner, wanted.parsed) if wanted else None
        # Without a generation prompt the model must open a turn itself, so that does not end ours.
        roles = model.prompt_encoder.role_tokens if self.request.generation_prompt else frozenset()
        return TurnReader(scanner, answer, roles, model.format)

    @property
    def _tokens_left(self) -> int:
        """How many more tokens the request's limit and the context allow. Asides take only context."""
        taken = len(self.prompt.tokens) + self.transcript.aside_tokens
        limit = self.prepared.max_tokens + len(self.prepared.prefill)
        longest_turn = min(limit, self.info.context_size - taken)
        return longest_turn - len(self.transcript.pieces)

    async def _next_job(self) -> Job:
        model, transcript = self._model, self.transcript
        so_far = await transcript.with_asides()
        guide = await self._guide(so_far)
        sampling = self.request.sampling
        if sampling.seed is not None:
            # With the same seed, a retry would sample the very text that was just removed.
            sampling = replace(sampling, seed=sampling.seed + self._rewind_count)
        self._job_count += 1
        self._passes_of_earlier_jobs = self.usage.passes
        tokens = self.prompt.tokens + so_far.tokens
        self.record.begin_job(len(tokens), observed=self.info.capabilities.reports_progress)
        return Job(
            tokens,
            sampling,
            # An upstream's piece may hold several tokens, so `_tokens_left` can be more than the
            # context has room for, and SGLang refuses such a limit.
            min(self._tokens_left, self.info.context_size - len(tokens)),
            self.request.logprobs,
            guide=guide,
            stops=model.vocabulary.stops,
            markers=model.format.tags | model.prompt_encoder.role_tokens,
            checkpoint_tokens=model.checkpoint_tokens if self._may_inject else frozenset(),
            generated=[piece.token for piece in transcript.pieces[len(self.prepared.prefill) :]],
            message_ends=model.prompt_encoder.message_ends,
            branch_points=self.prompt.branch_points,
            images=self.prompt.images,
            cache_salt=self.request.cache_salt,
        )

    async def _guide(self, so_far: TurnPrefix) -> Guide | None:
        """The guide of the next job. Like the parser, it sees the turn without its asides."""
        model, plan, steering = self._model, self._reviewer.plan, self._steering
        tools = self.request.callable_tools if steering.retries_calls else ()
        if not steering.guided or not (tools or plan.masked or plan.reasoning_budget is not None):
            return None
        if self.transcript.asides:
            so_far = await self.transcript.without_asides()

        def new_guide() -> Guide:
            masked, format, scanner = plan.masked, model.format, self._new_scanner()
            matcher = None
            if masked:
                matcher = Matcher.after(model.grammar_tokens, format, masked.target, masked.begun)
            return Guide(model.vocabulary, format, plan, tools, scanner, so_far.tokens, matcher)

        return await asyncio.to_thread(new_guide)

    @property
    def _may_inject(self) -> bool:
        """Whether a note or a definition is likely enough to be worth a checkpoint before its place."""
        request = self.request
        demands = request.answer_schema or request.demands_call
        has_rules = demands or any(tool.must_be_valid for tool in request.tools)
        return bool(self._undefined_tools or has_rules or self._reviewer.plan.no_calls)

    def _on_outputs(self, outputs: list[Output]) -> Steps:
        """Stops at the first output that leads to steps. The job ends there, so the rest is dropped."""
        for output in outputs:
            if steps := self._on_output(output):
                return steps
        return ()

    def _on_output(self, output: Output) -> Steps:
        if isinstance(output, Piece):
            return self._on_piece(output)
        self._on_status(output)
        return self._end_text(output.reason, cacheable=True) if isinstance(output, Ended) else ()

    def _on_status(self, output: Output) -> None:
        """Only the first job's cache hit is reported, since later jobs hit the turn's own tokens."""
        usage = self.usage
        if isinstance(output, Started | JobProgress):
            self.record.set_evaluated(
                output.cached if isinstance(output, Started) else output.evaluated
            )
        if isinstance(output, Started) and self._job_count == 1:
            usage.cached_tokens, usage.diverged_at = output.cached, output.diverged_at
        elif isinstance(output, Ended) and output.counted and self._job_count == 1:
            usage.cached_tokens, usage.completion_tokens = output.counted
            usage.diverged_at = usage.cached_tokens

    def _on_piece(self, piece: Piece) -> Steps:
        self.usage.passes = self._passes_of_earlier_jobs + piece.passes
        self._record(piece)
        return self._reviewer.after_piece(piece) or self._due_definition() or self._check_budget()

    def _record(self, piece: Piece) -> None:
        self.transcript.pieces.append(piece)
        self.record.stage = "generating"
        self.usage.completion_tokens += 1
        self.usage.reasoning_tokens += self.scanner.thinking
        if piece.logprob is not None:
            self._emitter.pending_logprobs += logprob_events(piece, self._model.vocabulary)

    def _due_definition(self) -> Steps:
        """With tools on demand, a tool's definition is injected once the model has named the tool."""
        if self._undefined_tools and (opening := self.scanner.opening):
            if opening.call and opening.call.name in self._undefined_tools:
                return (Inject(opening.call.name, "definition"),)
        return ()

    def _check_budget(self) -> Steps:
        """Enforce the reasoning budget for a driver that has no guide to do it."""
        reviewer = self._reviewer
        budget = None if self._steering.guided else reviewer.plan.reasoning_budget
        if budget is not None and self.usage.reasoning_tokens >= budget:
            scanner = reviewer.reader.scanner
            if scanner.thinking and not scanner.in_sketch:
                closing = scanner.cut_reasoning(BUDGET_SENTENCE)
                return self._steering.on_spent_budget(scanner.size, closing, reviewer.situation)
        return ()

    def _end_text(self, reason: FinishReason, *, cacheable: bool = False) -> Steps:
        """Tell the parser that the text has ended. The turn ends too, unless that leads to a retry."""
        steps = self._reviewer.at_end(reason)
        if self._emitter.stops.found:
            return (Finish("stop"),)
        return steps or (Finish(reason, cacheable=cacheable),)

    async def _carry_out(self, step: Step) -> Steps:
        """Returns the steps that this one leads to. They replace any that were to follow it."""
        match step:
            case Rewind():
                return await self._rewind(step)
            case Inject():
                await self._inject(step)
                return ()
            case Finish():  # Only one with `flush` comes here. `run` handles the others.
                if step.repair:
                    self._emitter.report(step.repair)
                return self._end_text(step.reason)

    async def _rewind(self, rewind: Rewind) -> Steps:
        transcript, emitter = self.transcript, self._emitter
        self._rewind_count += 1
        with self.record.rewinding(rewind.position):
            emitter.report(Repair(RepairKind.REGENERATED, rewind.detail))
        if rewind.hides_until is None:
            self._removed[rewind] = await self._truncate(rewind.position)
        else:
            await transcript.hide(rewind.position, rewind.hides_until)
        await transcript.insert(rewind.inserted)
        if rewind.restores:
            transcript.pieces += self._removed[rewind.restores]
            emitter.pending_logprobs += self._logprobs(self._removed[rewind.restores])
        # A second try has to be compared with the first before any of it is sent.
        self._streams_arguments &= not (rewind.fault or rewind.plan.no_calls)
        steps = self._reviewer.after_rewind(rewind, self._new_reader())
        self._count_tokens()
        return steps

    async def _truncate(self, position: int) -> list[Piece]:
        self._emitter.drop_logprobs(len(self._logprobs(self.transcript.pieces_after(position))))
        return await self.transcript.truncate(position)

    def _logprobs(self, pieces: list[Piece]) -> list[TokenLogprob]:
        vocabulary = self._model.vocabulary
        return [event for piece in pieces for event in logprob_events(piece, vocabulary)]

    def _count_tokens(self) -> None:
        """Count the turn's tokens anew, since those that a rewind removed do not count."""
        pieces, prefilled = self.transcript.pieces, len(self.prepared.prefill)
        starts = [*accumulate((len(piece.text) for piece in pieces), initial=0)][prefilled:-1]
        thoughts = [span for span in self.scanner.spans() if span[2] == "reasoning"]
        self.usage.completion_tokens = len(starts)
        self.usage.reasoning_tokens = sum(
            bisect_left(starts, end) - bisect_left(starts, start) for start, end, _ in thoughts
        )

    async def _inject(self, step: Inject) -> None:
        """An injection is undone if it would leave the model no room to go on."""
        before = (self.prompt, self._defined_tools, self._notes, self.transcript.asides)
        text, place = await self._place(step)
        if self._tokens_left <= 0:
            self.prompt, self._defined_tools, self._notes, self.transcript.asides = before
        else:
            self.record.add_note(step.kind, text, place)
        self._update_prompt_usage()

    async def _place(self, step: Inject) -> tuple[str, Place]:
        """Put the step's words as late as they can go, so that most of the KV cache stays valid."""
        encoder, transcript, text = self._model.prompt_encoder, self.transcript, step.text
        if step.kind == "definition":
            self._undefined_tools.remove(step.text)
            text = encoder.definition(next(t for t in self.request.tools if t.name == step.text))
        if step.kind == "lead-in":
            transcript.add_lead_in(await asyncio.to_thread(encoder.aside, text))
            self._emitter.skip_first_space()
            return text, "answer"
        if closer := self.scanner.reasoning_closer:
            await transcript.add_paragraph(closer, await asyncio.to_thread(encoder.aside, text))
            return text, "reasoning"
        if step.kind == "definition":
            self._defined_tools += (step.text,)
        else:
            self._notes += (text,)
        self.prompt = await asyncio.to_thread(
            encoder.render, self.request, self._defined_tools, self._notes
        )
        return text, "prompt"

    def _update_prompt_usage(self) -> None:
        prefill = len(self.prepared.prefill)
        self.usage.prompt_tokens = len(self.prompt.tokens) + prefill + self.transcript.aside_tokens

    async def _finish(self, finish: Finish, durations: Durations) -> list[TurnEvent]:
        emitter = self._emitter
        if finish.repair:
            emitter.report(finish.repair)
        finish = replace(finish, repair=None)
        finish = self._steering.on_finish(finish, "".join(emitter.text), self._reviewer.situation)
        if finish.repair:
            emitter.report(finish.repair)
        if finish.text:
            emitter.put_own_words(finish.text)
        had_repeats = finish.reason == "length" and emitter.drop_repeats()
        if finish.position is not None:
            await self._truncate(len(self.transcript.text[: finish.position].rstrip()))
        is_whole = finish.cacheable or finish.position is not None
        if is_whole and not had_repeats and not self.prepared.prefill:
            await self._cache_turn(finish.reason, finish.text)
        events = emitter.take(last=True)
        if self._model.settings.read_ahead and not emitter.calls:
            await self._prefetch(complete=finish.reason == "stop" and emitter.has_text)
        reason = "tool_calls" if emitter.calls and finish.reason == "stop" else finish.reason
        used = self.usage.prompt_tokens + self.usage.completion_tokens
        is_full = reason == "length" and used >= self.info.context_size
        finished = Finished(reason, self.usage, emitter.stops.found, is_full, durations)
        return [*events, logged(finished)]

    async def _cache_turn(self, reason: FinishReason, own_words: str) -> None:
        """Keep the turn's tokens for the next request, if they match what the client will send back.

        They do not if the token limit fell inside a call or a character, or if they are not UTF-8.
        """
        pieces = self.transcript.pieces
        ends_in_text = bool(pieces and pieces[-1].text) and not self._emitter.had_truncated_call
        if reason == "stop" or ends_in_text:
            turn = await self.transcript.with_asides()
            if turn.tokens and "\ufffd" not in turn.text:
                no_calls = self._reviewer.plan.no_calls
                self._model.prompt_encoder.token_cache.remember(
                    self.prepared.id,
                    replace(self.request, allowed_tools=()) if no_calls else self.request,
                    self.prompt.template_text,
                    Generated(turn.text, tuple(turn.tokens)),
                    self._text_as_sent + own_words,
                    self._notes,
                )

    @property
    def _text_as_sent(self) -> str:
        """The turn's text, without any words that stood before a demanded call."""
        text = self.transcript.text
        if not self._reviewer.prose.strip():
            return text
        spans = self.scanner.spans()
        return "".join(text[start:end] for start, end, kind in spans if kind != "text")

    async def _prefetch(self, *, complete: bool) -> None:
        """Without a call it is the user's turn, and the driver can prefill the next prompt meanwhile."""
        if cache := self._model.cache:
            tokens = self.prompt.tokens + (await self.transcript.with_asides()).tokens
            salt, dated = self.request.cache_salt, self._model.prompt_encoder.prints_date
            cache.prefetch(
                Prefetch(tokens, len(self.prompt.tokens), complete, self._next_prompt, salt, dated)
            )

    def _next_prompt(self) -> Job | None:
        """The driver calls this on a thread of its own, after the turn has ended."""
        model, encoder = self._model, self._model.prompt_encoder
        content, _, reasoning = encoder.token_cache.parse(
            self.prompt.ending, self.transcript.text, self.request.tools
        )
        if stop := self._emitter.stops.found:
            content = content.partition(stop)[0]
        prompt = encoder.render_next(self.request, Message("assistant", content, reasoning))
        if not prompt:
            return None
        return Job(
            prompt.tokens,
            self.request.sampling,
            0,
            stops=model.vocabulary.stops,
            message_ends=encoder.message_ends,
            branch_points=prompt.branch_points,
            images=prompt.images,
        )


def _final_step(steps: Steps) -> Finish | None:
    """The next step, if it ends the turn at once."""
    return steps[0] if steps and isinstance(steps[0], Finish) and not steps[0].flush else None
