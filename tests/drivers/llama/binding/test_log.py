"""What of llama.cpp's own log reaches ours."""

import logging

import gguf
import pytest

from proxy.drivers.llama.backend import Feed
from proxy.drivers.llama.binding import library
from proxy.support.child import serving
from proxy.support.client import Client
from tests.drivers.llama.rig import on
from tests.tiny import write_model

WARNING = 3


@pytest.fixture
def without_pre_tokenizer(tmp_path, monkeypatch):
    monkeypatch.setattr(gguf.GGUFWriter, "add_tokenizer_pre", lambda *_: None)
    return write_model(tmp_path / "old.gguf")


@pytest.mark.parametrize("flags", [(), ("--verbose",), ("--verbose", "--idle-unload", 60)], ids=str)
def test_a_warning_is_shown_once_and_the_rest_on_request(without_pre_tokenizer, tmp_path, flags):
    with serving(without_pre_tokenizer, "--cache-dir", tmp_path, *flags) as child:
        Client(child.url).ask({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1})
        log = child.log.read_text()
    assert log.count("llama.cpp: load: GENERATION QUALITY WILL BE DEGRADED!") == 1
    assert "****" not in log
    assert ("llama.cpp: llama_context: n_ctx =" in log) == bool(flags)


def test_text_from_a_models_file_stays_one_line_of_text(caplog):
    with caplog.at_level(logging.INFO, "proxy"):
        for _ in range(2):
            library._on_log(WARNING, b"load: token 'a\n12:00:00 ready \x1b[2J' is odd\n", None)
    assert caplog.messages == ["llama.cpp: load: token 'a 12:00:00 ready \\x1b[2J' is odd"]


@on("attention")
def test_a_full_context_is_no_warning(new_rig, caplog):
    rig = new_rig(size=256, sequences=1)
    with caplog.at_level(logging.INFO, "proxy"):
        assert rig.backend.decode([Feed(0, 0, [5] * 128, 0)])
        assert rig.backend.decode([Feed(0, 128, [5] * 128, 0)])
        assert rig.backend.decode([Feed(0, 256, [5], 0)]) is None
    assert not caplog.messages
