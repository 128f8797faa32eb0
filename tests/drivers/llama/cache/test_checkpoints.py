"""Checkpoints inside long messages, and which of them are kept."""

from proxy.core.request import Sampling
from proxy.drivers import Job
from proxy.drivers.llama.cache.checkpoints import by_usefulness, those_that_pay
from tests.drivers.llama.rig import on, text


@on("fake-recurrent")
def test_a_long_message_is_reused_up_to_an_interval_also_from_disk(new_rig, tmp_path):
    long = text(0, 7000)
    rig = new_rig(size=16384, disk=tmp_path)
    rig.ask(long)
    rig.cache.close()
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
    assert len(rig.checkpoints(prompt)) == 16
    assert rig.ask([*prompt[:47], 1, 2, 3]).cached == 45


def test_when_ram_is_short_the_last_two_and_the_branch_points_go_last():
    kept = by_usefulness({100, 900, 1000, 3000, 5000, 5050, 6000, 6100}, {900, 1000})
    assert kept == [6100, 6000, 5000, 900, 1000, 5050, 3000, 100]


def test_of_checkpoints_that_lie_close_together_only_the_first_gets_a_pass_of_its_own():
    wanted = {20, 1020, 1500, 1989, 1997, 2000}
    assert those_that_pay(wanted, cached=1000, min_gain=100) == {1500, 1989, 2000}
    assert those_that_pay(wanted, cached=1000, min_gain=0) == wanted - {20}
    assert those_that_pay({26, 34, 37}, cached=0, min_gain=100) == {37}


@on("fake-recurrent")
def test_a_checkpoint_that_stands_in_for_a_branch_point_lasts_as_long(new_rig, tmp_path):
    rig, prompt = new_rig(disk=tmp_path, checkpoint_bytes=40_000), text(0, 100)
    rig.costs.min_checkpoint_gain = lambda: 20
    for number in range(30):
        prompt = prompt + text(number + 1, 60)
        rig.submit(Job(prompt, Sampling(temperature=0), 1, branch_points=frozenset({105})))
        rig.finish()
    rig.cache.close()
    assert new_rig(disk=tmp_path).ask([*prompt[:105], 1, 2, 3]).cached == 100
