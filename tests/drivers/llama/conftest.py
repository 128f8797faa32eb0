from contextlib import ExitStack, closing
from functools import cache

import pytest

from proxy.drivers.llama import binding
from tests.drivers.llama.headed import HEADS, write_headed
from tests.drivers.llama.rig import FAKES, Rig
from tests.tiny import write_model


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """Gives the loaded tiny model of a kind."""
    folder = tmp_path_factory.mktemp("kinds")
    with ExitStack() as stack:

        @cache
        def load(kind):
            path = folder / f"{kind}.gguf"
            if kind in HEADS:
                write_headed(path, kind)
            else:
                write_model(path, kind, window=128)
            return stack.enter_context(closing(binding.Model(path, 0, with_head=True)))

        yield load


@pytest.fixture(autouse=True)
def the_cache_waits_for_a_busy_machine(monkeypatch):
    """A server gives up on a slow disk within seconds, and a test's result must not hang on that."""
    monkeypatch.setattr("proxy.drivers.llama.cache.restoring._PATIENCE_SECONDS", 300)
    monkeypatch.setattr("proxy.drivers.llama.cache.store._STUCK_SECONDS", 300)


@pytest.fixture
def kind():
    return "fake"


@pytest.fixture
def new_rig(kind, model_of):
    """Makes rigs on the kind of model that `rig.on` names, and closes them after the test."""
    model = kind if kind in FAKES else model_of(kind)
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(closing(Rig(model, **options)))
