"""The pool's policy, on processes that only pretend. The machine holds ten units of memory."""

import asyncio
import random
from contextlib import ExitStack

import pytest

from proxy.core.errors import ModelError, QueueFullError
from proxy.core.settings import ModelSettings, Upstream
from proxy.drivers import MemoryUse
from proxy.models.resolve import LocalModel
from proxy.runtime import pool as pooling
from proxy.runtime.budget import Budget
from proxy.runtime.catalog import Catalog, ModelCard
from proxy.runtime.pool import Pool, ProcessEndedError
from proxy.runtime.spec import ModelSpec

ROOM = 10


class Pretended:
    def __init__(self, world, name):
        self.world, self.name, self.ended = world, name, asyncio.Future()
        self.card = world.cards[name]

    async def plan_budget(self):
        return Budget(self.card)

    async def missing_memory(self, budget, loaded):
        await asyncio.sleep(0)
        for kind in ("gpu", "ram"):
            if sum(getattr(memory, kind) for memory in (*loaded, self.card.memory)) > ROOM:
                return kind
        return None

    async def load(self, budget, loaded, unloaded):
        await asyncio.sleep(0)
        self.world.log.append(f"load {self.name}")
        if self.name == "upstream":
            await asyncio.Future()
        if errors := self.world.errors.get(self.name):
            raise errors.pop()
        self.world.resident.add(self)
        assert sum(process.card.memory.ram for process in self.world.resident) <= ROOM
        return self.card

    async def stop(self):
        await asyncio.sleep(0)
        if self in self.world.resident:
            self.world.log.append(f"unload {self.name}")
        self.die()

    def die(self):
        self.world.resident.discard(self)
        if not self.ended.done():
            self.ended.set_result("was killed")


class World:
    def __init__(self, idle=0, path=None, queue=256, **sizes):
        memories = {k: v if isinstance(v, MemoryUse) else MemoryUse(v) for k, v in sizes.items()}
        self.cards = {name: ModelCard(name, "chat", memory=m) for name, m in memories.items()}
        self.log, self.errors, self.resident, self.started = [], {}, set(), []
        settings, local = ModelSettings(idle_unload=idle), path and LocalModel("", path)
        special = {"upstream": ModelSettings(upstream=Upstream("http://localhost:1"))}
        budgets = {
            ModelSpec(name, special.get(name, settings), local): Budget(card)
            for name, card in self.cards.items()
        }
        self.pool = Pool(Catalog(self.cards.values()), budgets, self.start, queue)

    async def start(self, spec):
        self.started.append(Pretended(self, spec.name))
        return self.started[-1]

    async def use(self, *names, **options):
        for name in names:
            with self.pool.lease(name, **options) as lease:
                process = await lease
        return process

    def hold(self, name):
        """A request that lasts until its stack is closed."""
        stack = ExitStack()
        return stack, stack.enter_context(self.pool.lease(name))


async def settled():
    for _ in range(50):
        await asyncio.sleep(0)


def scenario(test):
    def run(monkeypatch, tmp_path):
        wanted = test.__code__.co_varnames[: test.__code__.co_argcount]
        given = {"monkeypatch": monkeypatch, "tmp_path": tmp_path}
        asyncio.run(asyncio.wait_for(test(*(given[name] for name in wanted)), 30))

    return run


@scenario
async def test_the_least_recently_used_model_makes_room():
    world = World(a=4, b=4, c=4)
    await world.use("a", "b", "a", "c")
    assert world.log == ["load a", "load b", "unload b", "load c"]
    assert [*world.pool.catalog.loaded] == ["a", "c"]


@scenario
async def test_a_steady_pool_has_ended_its_loads_and_unloads_and_begins_no_load():
    world = World(a=1, b=1, c=1)
    await world.use("a")
    _request, _ = world.hold("b")
    await asyncio.sleep(0)
    async with world.pool.steady() as processes:
        assert [process.name for process in processes] == ["a", "b"]
        _later, for_c = world.hold("c")
        await settled()
        assert not for_c.done()
    await for_c
    unloading = asyncio.create_task(world.pool.unload("a"))
    await asyncio.sleep(0)
    async with world.pool.steady() as processes:
        assert [process.name for process in processes] == ["b", "c"]
        assert world.log[-1] == "unload a"
    await unloading


@scenario
async def test_an_idle_model_goes_before_an_older_one_that_is_busy():
    world = World(a=4, b=4, c=4)
    _request, lease = world.hold("a")
    await lease
    await world.use("b", "c")
    assert world.log[2:] == ["unload b", "load c"]


@scenario
async def test_only_a_model_in_the_memory_that_is_short_is_unloaded():
    world = World(on_cpu=2, a=MemoryUse(1, 8), b=MemoryUse(1, 8))
    await world.use("on_cpu", "a", "b")
    assert world.log[2:] == ["unload a", "load b"]


@scenario
async def test_two_models_take_turns_and_no_request_is_cut():
    world = World(a=8, b=8)
    running, first = world.hold("a")
    await first
    waiting, for_b = world.hold("b")
    await settled()
    _later, for_a = world.hold("a")
    also_waiting, for_b_too = world.hold("b")
    await settled()
    assert (world.log, for_b.done(), for_a.done()) == (["load a"], False, False)
    running.close()
    await settled()
    assert (for_b.done(), for_b_too.done(), for_a.done()) == (True, True, False)
    _latest, for_b_again = world.hold("b")
    waiting.close()
    also_waiting.close()
    await settled()
    assert (for_a.done(), for_b_again.done()) == (True, False)
    assert world.log == ["load a", "unload a", "load b", "unload b", "load a"]


@scenario
async def test_a_model_opens_again_when_the_client_that_wanted_its_room_leaves():
    world = World(a=8, b=8)
    _running, first = world.hold("a")
    await first
    waiting, _ = world.hold("b")
    await settled()
    _later, for_a = world.hold("a")
    waiting.close()
    assert await for_a is first.result()
    await settled()
    assert (world.log, world.started[1].ended.done()) == (["load a"], True)


@scenario
async def test_an_idle_model_is_unloaded_and_keep_alive_replaces_its_limit():
    world = World(idle=0.01, a=1, b=1)
    kept = await world.use("b", keep_alive=float("inf"))
    request, lease = world.hold("a")
    await lease
    await asyncio.sleep(0.03)
    assert world.pool.catalog.loaded == {"a": None, "b": None}
    request.close()
    assert world.pool.catalog.loaded["a"] is not None
    await lease.result().ended
    await world.use("b")
    assert not kept.ended.done()
    await world.use("b", keep_alive=0)
    await kept.ended
    assert world.pool.crashes == {}


@scenario
async def test_an_unload_that_is_asked_for_waits_for_running_requests():
    world = World(a=1)
    request, lease = world.hold("a")
    process = await lease
    await world.pool.unload("a")
    await settled()
    assert not process.ended.done()
    request.close()
    await process.ended
    await world.use("a")
    await world.pool.unload("a")
    assert world.pool.catalog.loaded == {}


@scenario
async def test_only_the_next_request_starts_a_killed_model_again():
    world = World(a=1)
    (await world.use("a")).die()
    await settled()
    assert (world.log, world.pool.crashes) == (["load a"], {"a": 1})
    assert await world.use("a") is world.started[1]


@scenario
async def test_a_failed_load_is_not_tried_again_until_a_pause_or_a_new_file(monkeypatch, tmp_path):
    (file := tmp_path / "a.gguf").write_text("damaged")
    world = World(path=file, a=1)
    world.errors["a"] = [ModelError("it is damaged")] * 2

    async def refused():
        with pytest.raises(ModelError, match="a could not be loaded: it is damaged"):
            await world.use("a")

    await asyncio.gather(refused(), refused())
    await refused()
    assert len(world.started) == 1
    later = pooling.time.monotonic() + 16
    with monkeypatch.context() as patched:
        patched.setattr(pooling, "time", type("Clock", (), {"monotonic": lambda: later}))
        await refused()
        later += 16
        await refused()
    assert len(world.started) == 2
    file.write_text("made whole again")
    assert await world.use("a") is world.started[2]


@scenario
async def test_a_process_that_dies_while_it_loads_gets_one_more_try():
    world = World(a=1, b=1)
    death = ProcessEndedError("its process was killed")
    world.errors = {"a": [death], "b": [death] * 5}
    await world.use("a")
    with pytest.raises(ModelError, match="b could not be loaded: its process was killed"):
        await world.use("b")
    assert world.log == ["load a", "load a", "load b", "load b"]


@scenario
async def test_any_mix_of_requests_departures_and_deaths_is_served_within_the_memory():
    for seed in range(20):
        world, chance, killed = World(idle=0.001, a=8, b=6, c=3, d=2), random.Random(seed), set()

        async def client(world=world, chance=chance, killed=killed):
            for _ in range(15):
                with world.pool.lease(chance.choice("abcd")) as lease:
                    process = await lease if chance.random() < 0.8 else None
                    for _ in range(chance.randrange(12)):
                        await asyncio.sleep(0)
                    assert not process or process in world.resident | killed
                    if process and chance.random() < 0.05:
                        killed.add(process)
                        process.die()

        await asyncio.gather(*(client() for _ in range(8)))
        await world.pool.close()
        assert all(process.ended.done() for process in world.started)


@scenario
async def test_a_silent_upstream_holds_up_no_other_load_and_no_clearing_of_the_cache():
    world = World(upstream=0, a=1)
    _request, lease = world.hold("upstream")
    await settled()
    await world.use("a")
    async with world.pool.steady() as processes:
        assert ([process.name for process in processes], lease.done()) == (["a"], False)


@scenario
async def test_one_models_waiting_requests_leave_the_others_their_slots():
    world = World(queue=2, upstream=0, a=1)
    _requests = [world.hold("upstream") for _ in range(3)]
    with pytest.raises(QueueFullError):
        world.hold("upstream")
    _running, lease = world.hold("a")
    await lease
    with pytest.raises(QueueFullError):
        world.hold("a")
