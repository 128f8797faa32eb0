"""What the engine says of a request before its tokens come."""

from proxy.drivers import JobProgress, Piece, Started
from tests.drivers.llama.rig import STATES, on, text


@on("fake", *STATES)
def test_each_chunk_of_a_prefill_is_reported_as_it_is_done(new_rig):
    rig = new_rig()
    running = rig.start(text(0, 500))
    while not running.pieces:
        rig.scheduler.step()
        assert running.pieces or running.outputs[-1] == JobProgress(rig.evaluated)
    rig.finish()
    rig.check(running)
    kinds = [type(output) for output in running.outputs]
    assert kinds[0] is Started
    assert 3 <= kinds.count(JobProgress) == kinds.index(Piece) - 1


def test_a_request_that_loses_its_slot_says_so(new_rig):
    rig = new_rig()
    decode = rig.backend.decode
    rig.backend.decode = lambda feeds: decode(feeds) if len(feeds) == 1 else None
    asked = [rig.start(text(seed, 30), 9) for seed in range(2)]
    rig.finish()
    assert [JobProgress(None) in each.outputs for each in asked] == [False, True]
