"""Checkpoints inside long messages, and which of them are kept."""

from proxy.core.request import Sampling
from proxy.drivers import Job
from proxy.drivers.llama.cache.checkpoints import least_useful
from tests.drivers.llama.rig import on, text


@on("fake-recurrent")
def test_a_long_message_is_reused_up_to_an_interval_also_from_disk(new_rig, tmp_path):
    long = text(0, 7000)
    rig = new_rig(size=16384, disk=tmp_path)
    rig.ask(long)
    rig.cache.persist(closing=True)
    for each in (rig, new_rig(size=16384, disk=tmp_path)):
        assert each.ask(long[:6500] + text(1, 9)).cached == 6144
        assert each.ask(long[:3000] + text(1, 9)).cached == 2048


@on("fake-recurrent")
def test_a_branch_point_outlasts_any_number_of_later_messages(new_rig):
    rig, prompt = new_rig(), text(0, 100)
    for number in range(30):
        prompt = prompt + text(number + 1, 60)
        rig.submit(Job(prompt, Sampling(temperature=0), 1, branch_points=frozenset({40, 45, 50})))
        rig.finish()
    assert max(len(slot.checkpoints) for slot in rig.cache.slots) == 16
    assert rig.ask([*prompt[:47], 1, 2, 3]).cached == 45


def test_when_ram_is_short_the_last_two_and_the_branch_points_go_last():
    kept, order = {100, 900, 1000, 3000, 5000, 5050, 6000, 6100}, []
    while kept:
        order.append(least_useful(kept, {900, 1000}))
        kept.remove(order[-1])
    assert order == [100, 3000, 5050, 1000, 900, 5000, 6000, 6100]
