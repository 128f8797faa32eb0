"""What llama.cpp says that it allocated in a real load, beside what was planned."""

import re
from collections import Counter
from contextlib import closing
from unittest.mock import patch

from proxy.drivers.llama import binding
from proxy.drivers.llama.binding.library import listen_to_log
from proxy.drivers.llama.fit.fitting import load_fitted, make_planner, this_machine
from proxy.drivers.llama.fit.shape import MIB


def planned_and_allocated(path, settings, draft=None, projector=None):
    """The plan, and the bytes of all buffers by the name of their device."""
    with binding.measure_model(path, "model", draft, projector) as shape:
        plan = make_planner(shape, this_machine(settings), settings).best()
    log = []
    with (
        patch(
            "proxy.drivers.llama.fit.fitting.FittedModel._snapshots_are_cheap", return_value=True
        ),
        listen_to_log(log.append),
        closing(load_fitted(path, path.name, settings, draft, None, projector)),
    ):
        start = [index for index, line in enumerate(log) if "loaded meta data" in line][
            -1 - bool(draft)
        ]
        sizes = re.findall(r"(\S+) +\w+ buffer size = +([\d.]+) MiB", "\n".join(log[start:]))
    allocated = Counter()
    for device, size in sizes:
        allocated["RAM" if re.search("CPU|Host|AMX", device) else device] += float(size) * MIB
    return plan, allocated
