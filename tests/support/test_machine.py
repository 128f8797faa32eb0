import sys

import pytest

from proxy.support import machine

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's own files")

INTEL = {"cpu_core/cpus": "0-11"} | {
    f"system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu & ~1}-{cpu | 1}"
    if cpu < 12
    else cpu
    for cpu in range(20)
}
ARM = {
    f"system/cpu/cpu{cpu}/{name}": value
    for cpu, capacity in enumerate([414, 414, 414, 414, 870, 870, 870, 1024])
    for name, value in (("cpu_capacity", capacity), ("topology/thread_siblings_list", cpu))
}
UNIFORM = {f"system/cpu/cpu{cpu}/topology/thread_siblings_list": cpu % 8 for cpu in range(16)}


@pytest.mark.parametrize(
    ("files", "allowed", "threads"),
    [
        (INTEL, range(20), 6),
        (INTEL, range(12, 20), 8),
        (INTEL | {"cpu.max": "300000 100000"}, range(20), 3),
        (ARM, range(8), 4),
        (UNIFORM | {"cpu.max": "max 100000"}, range(16), 8),
    ],
)
def test_threads_are_the_performance_cores(tmp_path, monkeypatch, files, allowed, threads):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_DEVICES", tmp_path)
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(allowed))
    assert machine.usable_cores() == threads
