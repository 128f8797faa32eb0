"""One chat turn: generate until a step is due, carry it out, and go on. The cache makes that cheap."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from proxy.core.events import Event, FinishReason, Repair, RepairKind, Text
from proxy.core.vocabulary import Generated
from proxy.drivers import Ended, Job, Output, Piece, Started
from proxy.parsing import AnswerReader, Scanner
from proxy.turn.context import Prepared, TurnModel, logged, scored
from proxy.turn.deferral import Deferral
from proxy.turn.emitter import EventEmitter
from proxy.turn.events import Finished, TurnEvent, Usage
from proxy.turn.reader import TurnReader
from proxy.turn.review import Reviewer
from proxy.turn.steering import Steering
from proxy.turn.steps import Finish, Inject, Rewind, Step, Steps
from proxy.turn.transcript import Transcript


class Chat:
    """Owns one turn's prompt, transcript and usage, and runs on the event loop.

    Each stretch of generation is one job for the driver. The reviewer says which steps are due, and
    this class is the only one that carries them out.
    """

    def __init__(self, model: TurnModel, prepared: Prepared) -> None:
        self.request = request = prepared.request
        self.prompt = prepared.prompt
        self.transcript = Transcript(model, prepared.prefill)
        self.taken_back: list[str] = []
        self.usage = Usage(prepared.size)
        self._model = model
        self._prepared = prepared
        self._steering = Steering(
            request, model.format, guided=model.driver.info.capabilities.guides_tokens
        )
        self._emitter = EventEmitter(request, self._prefilled())
        self._reviewer = Reviewer(
            self._steering,
            self._steering.first_plan(prepared.constraint.spec if prepared.constraint else None),
            self._new_reader(),
            self.transcript,
            self._emitter,
            model.settings.loop_limit,
        )
        self._unseen = set(self.prompt.unseen)
        self._reached: tuple[str, ...] = ()
        self._notes: tuple[str, ...] = ()
        """With the definitions of the tools `_reached`, these end the prompt's last message."""
        self._jobs = self._earlier_passes = 0
        self._deferral: Deferral | None = None
        if model.driver.info.capabilities.defers_grammar and model.format.reasoning.openers:
            self._deferral = Deferral(model, self.transcript, self.prompt.ending)

    async def run(self) -> AsyncGenerator[list[TurnEvent]]:
        emitter = self._emitter
        self._report_request()
        steps = self._reviewer.review(self._reviewer.reader.replay(self.transcript.text))
        while not (steps and isinstance(steps[0], Finish) and not steps[0].flush):
            if steps:
                steps = await self._carry_out(steps[0]) or steps[1:]
            elif self._room <= 0 or (job := await self._job()).max_tokens <= 0:
                steps = (Finish("length", flush=True),)
            else:
                async with aclosing(self._generate(job)) as stream:
                    async for outputs in stream:
                        if steps := next(filter(None, map(self._take, outputs)), ()):
                            break
                        yield emitter.take()
        yield await self._finish(steps[0])

    def _generate(self, job: Job) -> AsyncGenerator[list[Output]]:
        deferral = self._deferral
        if job.grammar and deferral and not deferral.has_ended:
            if not deferral.is_open(self._new_scanner()):
                return self._reasoning_first(job, deferral)
        return self._model.driver.generate(job)

    async def _reasoning_first(self, job: Job, deferral: Deferral) -> AsyncGenerator[list[Output]]:
        """If the model does not reason, this gives nothing, and the next job's grammar will hold."""
        reasoned = False
        if deferral.may_begin(self._reviewer.plan):
            async with aclosing(deferral.if_it_reasons(job)) as stream:
                async for outputs in stream:
                    reasoned = True
                    yield outputs
        if not reasoned:
            self._jobs -= 1
            await deferral.end()
            self._count_prompt()

    @property
    def _room(self) -> int:
        read = len(self.prompt.tokens) + self.transcript.aside_tokens
        most = self._prepared.max_tokens + len(self._prepared.prefill)
        return min(most, self._model.driver.info.context_size - read) - len(self.transcript.pieces)

    def _report_request(self) -> None:
        constraint = self._prepared.constraint
        for note in self.request.notes:
            self._emitter.report(note)
        for gap in (*constraint.defects, *constraint.relaxed) if constraint else ():
            self._emitter.report(Repair(RepairKind.RELAXED_SCHEMA, str(gap)))

    def _prefilled(self) -> list[Event]:
        if not self._prepared.prefill:
            return []
        scanner = self._new_scanner()
        return scanner.feed(self.transcript.text) + scanner.finish("length")

    def _new_scanner(self, *, stream_arguments: bool = False) -> Scanner:
        return Scanner(
            self._model.format,
            self.request.tools,
            self.prompt.ending,
            stream_arguments=stream_arguments,
            answer_is_data=self.request.answer_schema is not None,
        )

    def _new_reader(self, *, may_call: bool = True) -> TurnReader:
        model, constraint, answer = self._model, self._prepared.constraint, None
        may_call &= self.request.tool_choice != "none"
        scanner = self._new_scanner(stream_arguments=model.settings.stream_arguments and may_call)
        if constraint and (wanted := constraint.spec.answer):
            answer = AnswerReader(scanner, wanted.parsed, streams=constraint.streams_answer)
        return TurnReader(scanner, answer, model.prompt_encoder.role_tokens, model.format)

    async def _job(self) -> Job:
        model, plan, transcript = self._model, self._reviewer.plan, self.transcript
        read, for_generation = await transcript.as_read(), None
        if not plan.is_free:
            written = await transcript.written() if transcript.asides else read
            if self._deferral and self._deferral.is_open(self._new_scanner()):
                written = self._deferral.once_closed(written)
                plan = replace(plan, reasoning_budget=0)
            for_generation = await asyncio.to_thread(
                model.grammar_backend.for_generation, plan, self._new_scanner, written
            )
        sampling = self.request.sampling
        if sampling.seed is not None:  # the same numbers again would repeat what was taken back
            sampling = replace(sampling, seed=sampling.seed + len(self.taken_back))
        self._jobs += 1
        self._earlier_passes = self.usage.passes
        tokens = self.prompt.tokens + read.tokens
        return Job(
            tokens,
            sampling,
            # An upstream's piece may hold several tokens, and SGLang refuses too high a limit.
            min(self._room, model.driver.info.context_size - len(tokens)),
            self.request.logprobs,
            guide=None if isinstance(for_generation, str) else for_generation,
            grammar=for_generation if isinstance(for_generation, str) else None,
            stops=model.vocabulary.stops,
            markers=model.format.tags | model.prompt_encoder.role_tokens,
            checkpoint_tokens=model.checkpoint_tokens if self._may_inject else frozenset(),
            generated=[piece.token for piece in transcript.pieces[len(self._prepared.prefill) :]],
            message_ends=model.prompt_encoder.message_ends,
        )

    @property
    def _may_inject(self) -> bool:
        """Whether a note or a definition is likely enough to be worth a checkpoint before its place."""
        request = self.request
        has_rules = request.answer_schema or any(tool.must_be_valid for tool in request.tools)
        return bool(self._unseen or has_rules or self._reviewer.plan.no_calls)

    def _take(self, output: Output) -> Steps:
        usage = self.usage
        if isinstance(output, Piece):
            return self._take_piece(output)
        if isinstance(output, Started) and self._jobs == 1:
            usage.cached_tokens, usage.diverged_at = output.cached, output.known
        elif isinstance(output, Ended):
            if output.counted and self._jobs == 1:
                usage.cached_tokens, usage.completion_tokens = output.counted
                usage.diverged_at = usage.cached_tokens
            return self._end(output.reason, cacheable=True)
        return ()

    def _take_piece(self, piece: Piece) -> Steps:
        reviewer, emitter, usage = self._reviewer, self._emitter, self.usage
        scanner = reviewer.reader.scanner
        usage.passes = self._earlier_passes + piece.passes
        if steps := reviewer.before(piece):
            return steps
        self.transcript.pieces.append(piece)
        usage.completion_tokens += 1
        usage.reasoning_tokens += scanner.thinking
        if piece.logprob is not None:
            emitter.waiting_scores += scored(piece, self._model.vocabulary)
        if piece.overruled:
            emitter.report(piece.overruled)
        if steps := reviewer.after(piece):
            return steps
        if self._unseen and (opening := scanner.opening) and opening.call:
            if opening.call.name in self._unseen:
                return (Inject(opening.call.name, "definition"),)
        budget = None if self._steering.guided else reviewer.plan.reasoning_budget
        if budget is not None and usage.reasoning_tokens >= budget:
            if scanner.thinking and not scanner.in_draft:
                position, closer = scanner.size, scanner.closer_at_budget
                return self._steering.on_spent_budget(position, closer, reviewer.situation)
        return ()

    def _end(self, reason: FinishReason, *, cacheable: bool = False) -> Steps:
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
            case Finish():
                if step.repair:
                    self._emitter.report(step.repair)
                return self._end(step.reason)

    async def _rewind(self, back: Rewind) -> Steps:
        transcript, emitter = self.transcript, self._emitter
        self.taken_back.append(transcript.text[back.position :])
        dropped = await transcript.cut(back.position, back.inserted)
        scores = sum(len(scored(piece, self._model.vocabulary)) for piece in dropped)
        del emitter.waiting_scores[max(0, len(emitter.waiting_scores) - scores) :]
        self.usage.completion_tokens = max(0, len(transcript.pieces) - len(self._prepared.prefill))
        emitter.report(Repair(RepairKind.REGENERATED, back.detail))
        if back.repair:
            emitter.report(back.repair)
        return self._reviewer.rewound(back, self._new_reader(may_call=not back.plan.no_calls))

    async def _inject(self, note: Inject) -> None:
        """What would leave the model no room to go on is left out."""
        prompt_encoder, transcript, text = self._model.prompt_encoder, self.transcript, note.text
        before = (self.prompt, self._reached, self._notes, transcript.asides)
        if note.kind == "definition":
            self._unseen.remove(note.text)
            text = prompt_encoder.definition(
                next(t for t in self.request.tools if t.name == note.text)
            )
        if note.kind == "lead-in":
            transcript.add_lead_in(await asyncio.to_thread(prompt_encoder.aside, text))
            self._emitter.skip_first_space()
        elif closer := self._reviewer.reader.scanner.reasoning_closer:
            await transcript.add_paragraph(
                closer, await asyncio.to_thread(prompt_encoder.aside, text)
            )
        else:
            if note.kind == "definition":
                self._reached += (note.text,)
            else:
                self._notes += (text,)
            self.prompt = await asyncio.to_thread(
                prompt_encoder.render, self.request, self._reached, self._notes
            )
        if self._room <= 0:
            self.prompt, self._reached, self._notes, transcript.asides = before
        self._count_prompt()

    def _count_prompt(self) -> None:
        prefill = len(self._prepared.prefill)
        self.usage.prompt_tokens = len(self.prompt.tokens) + prefill + self.transcript.aside_tokens

    async def _finish(self, finish: Finish) -> list[TurnEvent]:
        emitter = self._emitter
        if finish.repair:
            emitter.report(finish.repair)
        if finish.text:
            emitter.put(Text(finish.text))
        if finish.cacheable and not self._prepared.prefill:
            await self._remember(finish.reason)
        events = emitter.take(last=True)
        reason = "tool_calls" if emitter.calls and finish.reason == "stop" else finish.reason
        return [*events, logged(Finished(reason, self.usage, emitter.stops.found))]

    async def _remember(self, reason: FinishReason) -> None:
        pieces = self.transcript.pieces
        ends_in_text = bool(pieces and pieces[-1].text) and not self._emitter.was_cut
        if reason == "stop" or ends_in_text:
            read = await self.transcript.as_read()
            if read.tokens and "\ufffd" not in read.text:
                self._model.prompt_encoder.token_cache.remember(
                    self.request,
                    self.prompt.template_text,
                    Generated(read.text, tuple(read.tokens)),
                    self.transcript.text,
                    self._notes,
                )
