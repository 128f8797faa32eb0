import gc
import sys

import pytest

from proxy.cli import main
from proxy.core.settings import CACHE_DIR
from proxy.models.hub.client import HubError
from proxy.models.resolve import resolve
from scripts.llama_source import TEMPLATES
from tests.tiny import write_model


def pytest_collection():
    """Collecting makes many objects and little garbage."""
    gc.disable()


def pytest_collection_finish():
    """Keep the garbage collector from walking the modules and cases again and again."""
    gc.freeze()
    gc.set_threshold(5000)
    gc.enable()


def pytest_runtest_setup(item):
    """A skip would let CI pass without a large part of the tests."""
    if item.get_closest_marker("templates") and not TEMPLATES.is_dir():
        pytest.fail(f"{TEMPLATES} is missing; `make templates` gets it", pytrace=False)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny") / "tiny.gguf")


@pytest.fixture(scope="session")
def small():
    try:
        return resolve("HuggingFaceTB/SmolLM2-135M-Instruct", CACHE_DIR).path
    except HubError as error:
        pytest.skip(str(error))


@pytest.fixture
def command(monkeypatch, capfd, tmp_path):
    """Runs the command line in a scratch folder. Gives its exit status and all that it printed."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["toolcall-proxy", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            main()
        code = end.value.code or 0
        out, err = capfd.readouterr()
        return (1, code) if isinstance(code, str) else (code, out if not code else out + err)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("proxy.cli.start_logging", lambda: None)
    return run
