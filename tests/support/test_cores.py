import pytest

from proxy.support import cores
from proxy.support.cores import BusyTable, CoreShare


@pytest.fixture
def shares(tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "usable_cores", lambda: 8)
    (path := tmp_path / "table").write_bytes(bytes(BusyTable.size(3)))
    shares = [CoreShare() for _ in range(3)]
    with path.open("r+b") as file:
        for slot, share in enumerate(shares):
            share.join(BusyTable(file.fileno(), 3), slot)
    return shares


def test_models_that_compute_at_once_divide_the_cores(shares, monkeypatch):
    first, second, third = shares
    monkeypatch.setattr(cores, "monotonic", lambda: 100)
    assert [first.begin_pass(16), second.begin_pass(8), third.begin_pass(1)] == [16, 4, 1]
    second.end_pass()
    third.end_pass()
    assert first.begin_pass(8) == 2
    monkeypatch.setattr(cores, "monotonic", lambda: 101)
    assert first.begin_pass(8) == 8
