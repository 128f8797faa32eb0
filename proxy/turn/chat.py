"""One chat turn: generate until a step is due, carry it out, and go on.

A turn may take several jobs of the driver. Each rewind or note ends the running job, and the next one
has the prompt and the turn so far as its tokens. That is cheap, since most of them are in the KV cache.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from proxy.core.events import Repair
from proxy.drivers import Ended, Job, Output, Piece
from proxy.parsing import SpanScanner
from proxy.prompt.encoder import EncodedPrompt
from proxy.turn.context import Prepared, TurnModel
from proxy.turn.emitter import EventEmitter
from proxy.turn.events import Durations, TurnEvent
from proxy.turn.jobs import Meter, new_job, prefetch_next_prompt
from proxy.turn.policy import steering
from proxy.turn.policy.steps import Finish, Inject, Rewind, Step, Steps
from proxy.turn.review import Reviewer
from proxy.turn.trace import TurnRecord
from proxy.turn.transcript import Transcript


class Chat:
    """Runs one turn. The reviewer says which steps are due, and only this class carries them out."""

    def __init__(self, model: TurnModel, prepared: Prepared) -> None:
        self.prepared = prepared
        self.request = prepared.request
        self.info = model.driver.info
        self.transcript = transcript = Transcript(model, prepared)
        self.record = TurnRecord(lambda: transcript.text)
        self._meter = Meter(self.info.capabilities, prepared)
        self.usage = self._meter.usage
        self._model = model
        self._emitter = EventEmitter(
            self.request, model.vocabulary, transcript.parse_prefill(), self.record
        )
        self._reviewer = Reviewer(model, transcript, self._emitter, self.usage)
        self._removed: dict[Rewind, list[Piece]] = {}
        self._rewind_count = 0

    @property
    def prompt(self) -> EncodedPrompt:
        """The prompt as it now stands, with any notes and definitions that were added to it."""
        return self.transcript.prompt

    @property
    def scanner(self) -> SpanScanner:
        """The parser that has read the transcript as it now stands."""
        return self._reviewer.scanner

    async def run(self) -> AsyncGenerator[list[TurnEvent]]:
        """The turn's events, in batches as the driver gives its outputs. The last is `Finished`."""
        for note in (*self.request.notes, *self.prepared.unchecked):
            self._emitter.report(note)
        if self.request.max_tokens == 0:
            async with aclosing(self._warm_cache()) as batches:
                async for events in batches:
                    yield events
            return
        steps = self._reviewer.at_start()
        while not (finish := _final_step(steps)):
            if steps:
                steps = await self._carry_out(steps[0]) or steps[1:]
            elif (
                self.transcript.tokens_left <= 0 or (job := await self._next_job()).max_tokens <= 0
            ):
                steps = (Finish("length", flush=True),)
            else:
                async with aclosing(self._model.driver.generate(job)) as stream:
                    async for outputs in stream:
                        if steps := self._on_outputs(outputs):
                            break
                        yield self._meter.take_progress() + self._emitter.take()
        yield await self._finish(finish)

    async def _warm_cache(self) -> AsyncGenerator[list[TurnEvent]]:
        """Evaluate the prompt. Not every driver can stop there, so one token is sampled and dropped."""
        job = replace(await self._next_job(), max_tokens=1, guide=None)
        async with aclosing(self._model.driver.generate(job)) as stream:
            async for outputs in stream:
                self._meter.clock(outputs)
                for output in outputs:
                    if not isinstance(output, Piece):
                        self._meter.count(output)
                        self.record.note_progress(output)
                yield self._meter.take_progress()
        self.usage.completion_tokens = 0
        durations = Durations(self._meter.read_durations().prefill)
        yield [*self._emitter.take(last=True), self._meter.finish("length", durations)]

    async def _next_job(self) -> Job:
        self._meter.begin_job()
        job = await new_job(self._model, self.transcript, self._reviewer.rules, self._rewind_count)
        self.record.begin_job(len(job.tokens), observed=self.info.capabilities.reports_progress)
        return job

    def _on_outputs(self, outputs: list[Output]) -> Steps:
        """Stop at the first output that leads to steps. The job ends there, so the rest is dropped."""
        self._meter.clock(outputs)
        for output in outputs:
            self._meter.count(output)
            self.record.note_progress(output)
            if isinstance(output, Ended):
                return self._reviewer.at_end(output.reason, cacheable=True)
            if isinstance(output, Piece) and (steps := self._on_piece(output)):
                return steps
        return ()

    def _on_piece(self, piece: Piece) -> Steps:
        self.transcript.pieces.append(piece)
        self.usage.reasoning_tokens += self.scanner.thinking
        if piece.logprob is not None:
            self._emitter.add_logprobs([piece])
        return self._reviewer.after_piece(piece)

    async def _carry_out(self, step: Step) -> Steps:
        """Return the steps that this one leads to. They replace any that were to follow it."""
        match step:
            case Rewind():
                return await self._rewind(step)
            case Inject():
                await self._inject(step)
                return ()
            case Finish():  # Only one with `flush` comes here. `run` handles the others.
                self._emitter.report(step.repair)
                return self._reviewer.at_end(step.reason)

    async def _rewind(self, rewind: Rewind) -> Steps:
        transcript, usage = self.transcript, self.usage
        self._rewind_count += 1
        with self.record.rewinding(rewind.position):
            self._emitter.report(Repair(rewind.kind, rewind.detail))
        if rewind.hides_until is None:
            self._removed[rewind] = await self._truncate(rewind.position)
        else:
            await transcript.hide(rewind.position, rewind.hides_until)
        await transcript.insert(rewind.inserted)
        if rewind.restores:
            transcript.pieces += self._removed[rewind.restores]
            self._emitter.add_logprobs(self._removed[rewind.restores])
        steps = self._reviewer.after_rewind(rewind)
        # The tokens that a rewind has removed do not count.
        usage.completion_tokens, usage.reasoning_tokens = transcript.count_generated(self.scanner)
        return steps

    async def _truncate(self, position: int) -> list[Piece]:
        self._emitter.drop_logprobs(self.transcript.pieces_after(position))
        return await self.transcript.truncate(position)

    async def _inject(self, step: Inject) -> None:
        if step.kind == "lead-in":
            self._emitter.skip_first_space()
        if injected := await self.transcript.inject(step, self.scanner.reasoning_closer):
            self._emitter.report(step.repair)
            self.record.add_note(step.kind, *injected)
        self.usage.prompt_tokens = self.transcript.prompt_tokens

    async def _finish(self, finish: Finish) -> list[TurnEvent]:
        emitter, transcript, reviewer = self._emitter, self.transcript, self._reviewer
        durations = self._meter.read_durations()
        emitter.report(finish.repair)
        finish = steering.on_finish(reviewer.situation, finish, "".join(emitter.text))
        emitter.report(finish.repair)
        if finish.text:
            emitter.put_own_words(finish.text)
        had_repeats = finish.reason == "length" and emitter.drop_repeats()
        if finish.position is not None:
            await self._truncate(len(transcript.text[: finish.position].rstrip()))
        # The client can send the turn back as it was written only if it has got all of it. It has
        # not if the token limit fell inside a call or a character.
        is_whole = (finish.cacheable or finish.position is not None) and not had_repeats
        is_cut = emitter.had_truncated_call or not transcript.ends_in_text
        if is_whole and (finish.reason == "stop" or not is_cut):
            sent = reviewer.text_as_sent + finish.text
            await transcript.remember(sent, no_calls=reviewer.rules.no_calls)
        events, stop = emitter.take(last=True), emitter.stops.found
        if not emitter.calls:
            complete = finish.reason == "stop" and emitter.has_text
            await prefetch_next_prompt(self._model, transcript, stop, complete=complete)
        reason = "tool_calls" if emitter.calls and finish.reason == "stop" else finish.reason
        used = self.usage.prompt_tokens + self.usage.completion_tokens
        is_full = reason == "length" and used >= self.info.context_size
        finished = self._meter.finish(reason, durations, stop, is_full=is_full)
        return [*self._meter.take_progress(), *events, finished]


def _final_step(steps: Steps) -> Finish | None:
    """The next step, if it ends the turn at once."""
    return steps[0] if steps and isinstance(steps[0], Finish) and not steps[0].flush else None
