"""Choosing a projector by its header and a trial, and what a model's card then says."""

import shutil
import subprocess
import sys
from dataclasses import replace

import gguf
import pytest

from proxy.core.errors import ModelError
from proxy.core.settings import ModelSettings
from proxy.drivers import MemoryUse
from proxy.drivers.llama import binding
from proxy.drivers.llama.fit.shape import GIB, Gpu, Machine, ProjectorShape
from proxy.drivers.llama.vision import projector_trial
from proxy.runtime import budget
from proxy.runtime.opening import load_model
from proxy.runtime.projector import choose_projector
from proxy.runtime.spec import fetch_spec
from tests.common import ROOT
from tests.tiny import WIDTH
from tests.tiny_embedding import write_embedding_model
from tests.tiny_vision import write_projector

MODEL = "acme-7B-Q4_0.gguf"


@pytest.fixture
def spec(tiny, tmp_path):
    """The model lies in `tmp_path`."""
    shutil.copy(tiny, tmp_path / MODEL)

    def make(**flags):
        defaults = {"ctx_size": 512, "threads": 1, "cache_disk": 0, "cache_dir": tmp_path}
        return fetch_spec(str(tmp_path / MODEL), ModelSettings(**defaults | flags))

    return make


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr(projector_trial, "try_projector", binding.measure_projector)


def chosen(spec):
    return choose_projector(spec.local.path, spec.name, spec.candidates)


def write_header(path, name=None, width=WIDTH, kind="mmproj", sees=True, architecture="clip"):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(kind)
    if name:
        writer.add_name(name)
    writer.add_bool("clip.has_vision_encoder", sees)
    writer.add_uint32("clip.vision.projection_dim", width)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


@pytest.mark.parametrize(
    ("files", "is_shared", "outcome"),
    [
        ({"mmproj-F32": {}, "mmproj-F16": {}}, False, "mmproj-F16.gguf"),
        ({"mmproj-F16": {"name": "0123456789abcdef0123"}}, False, "mmproj-F16.gguf"),
        ({"mmproj-F16": {"width": 768, "kind": "old"}}, False, "mmproj-F16.gguf"),
        ({"mmproj-F16": {"name": "Other 7B"}}, False, "belongs to Other 7B"),
        ({"mmproj-acme-VL-7B": {}}, False, "belongs to another model"),
        ({"mmproj-acme-7B": {"width": 8}}, False, f"of width 8, and this one has {WIDTH}"),
        ({"mmproj-acme-7B": {"sees": False}}, False, "has no encoder for images"),
        ({"mmproj-acme-7B": {"architecture": "llama"}}, False, "is not a vision projector"),
        ({"mmproj-F16": {}}, True, "nothing says which of the folder's models"),
        ({"mmproj-other-7B-F16": {}, "acme-7B.mmproj-F32": {}}, True, "acme-7B.mmproj-F32.gguf"),
        ({"mmproj-F16": {"name": "Other"}, "mmproj-F32": {"name": "Acme 7B"}}, True, "F32.gguf"),
        ({"mmproj-acme-F16": {}, "mmproj-acme-7B-F32": {}}, True, "mmproj-acme-7B-F32.gguf"),
    ],
)
def test_only_the_models_own_projector_is_taken(
    tmp_path, spec, monkeypatch, caplog, files, is_shared, outcome
):
    monkeypatch.setattr(
        projector_trial, "try_projector", lambda _, path: ProjectorShape(path, 1, 1, 1, 1)
    )
    for name, header in files.items():
        write_header(tmp_path / f"{name}.gguf", **header)
    if is_shared:
        (tmp_path / "other-7B-Q4_0.gguf").write_bytes(b"GGUF")
    shape = chosen(spec())
    if outcome.endswith(".gguf"):
        assert (shape.path.name.endswith(outcome), shape.optional) == (True, True)
    else:
        assert (shape, "takes only text" in caplog.text) == (None, True)
        assert outcome in caplog.text


def test_a_projector_that_crashes_libmtmd_gives_way_to_another_precision(tmp_path, spec):
    damaged, sound = (write_projector(tmp_path / f"mmproj-{kind}.gguf") for kind in ("F16", "F32"))
    key = b"clip.vision.patch_size"
    # Its number is now marked as a float, and ggml aborts when it is read as an integer.
    damaged.write_bytes(damaged.read_bytes().replace(key + b"\4", key + b"\6"))
    with pytest.raises(ModelError, match=r"mmproj-F16.gguf: libmtmd crashes on it \(GGML_ASSERT"):
        chosen(spec(mmproj=str(damaged)))
    assert chosen(spec()).path == sound


@pytest.mark.usefixtures("in_this_process")
@pytest.mark.parametrize(
    ("options", "size", "cause"),
    [
        ({"width": 8}, None, "mismatch between text model"),
        ({"kind": "tiled"}, None, "needs a token that the model does not have"),
        ({}, 4000, "the file is cut short"),
        ({}, 40, "is not a GGUF file, or is damaged"),
    ],
)
def test_a_fault_is_an_error_only_in_a_named_file(tmp_path, spec, options, size, cause):
    path = write_projector(tmp_path / "mmproj.gguf", **options)
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(ModelError, match=cause):
        chosen(spec(mmproj=str(path)))
    assert not budget.plan_budget(spec(), Machine(GIB), None).card.takes_images


@pytest.mark.usefixtures("in_this_process")
@pytest.mark.parametrize("mmproj", [None, "none"])
def test_a_card_is_the_same_before_and_after_the_load(tmp_path, spec, mmproj):
    write_projector(tmp_path / "mmproj.gguf")
    model = spec(mmproj=mmproj, gpu_layers=0)
    planned = budget.plan_budget(model, Machine(GIB), None)
    with load_model(*budget.apply_budget(model, planned, [], [])) as loaded:
        assert loaded.card == planned.card
    assert planned.card.takes_images == (mmproj is None)


@pytest.mark.usefixtures("in_this_process")
def test_a_projector_that_fails_after_its_trial_leaves_a_text_model(tmp_path, spec, caplog):
    path = write_projector(tmp_path / "mmproj.gguf")
    model = replace(spec(), projector=chosen(spec()))
    path.unlink()
    with load_model(model) as loaded:
        assert not loaded.card.takes_images
    assert "takes only text: cannot load the projector" in caplog.text


@pytest.mark.parametrize(
    ("gpus", "loaded", "short"),
    [((), MemoryUse(3 * GIB), "ram"), ((Gpu(0, "card", 4 * GIB),), MemoryUse(1, 2 * GIB), "gpu")],
)
def test_a_model_has_no_room_where_its_projector_has_none(
    tmp_path, spec, monkeypatch, gpus, loaded, short
):
    machine, text = Machine(5 * GIB, gpus), spec()
    monkeypatch.setattr(budget, "free_memory", lambda _: machine)
    shape = ProjectorShape(tmp_path / "mmproj.gguf", 2 * GIB, 0, 1, 1, optional=True)
    for model, expected in [(text, None), (replace(text, projector=shape), short)]:
        assert (
            budget.missing_memory(model, budget.plan_budget(model, machine, None), [loaded])
            == expected
        )


def test_a_projector_that_does_not_fit_is_left_out_with_a_warning(tmp_path, spec, caplog):
    shape = ProjectorShape(tmp_path / "mmproj.gguf", 2 * GIB, 0, 1, 1, optional=True)
    model = replace(spec(), projector=shape)
    assert not budget.plan_budget(model, Machine(GIB), None).card.takes_images
    with load_model(model, Machine(GIB)) as loaded:
        assert not loaded.card.takes_images
    assert caplog.text.count("takes only text: mmproj.gguf does not fit") == 2


def test_an_embedding_model_refuses_a_named_projector_and_ignores_another(tmp_path):
    path = write_embedding_model(tmp_path / "search.gguf")
    projector = write_projector(tmp_path / "mmproj.gguf")
    found, named = (fetch_spec(str(path), ModelSettings(mmproj=m)) for m in (None, str(projector)))
    assert budget.plan_budget(found, Machine(GIB), None).card.kind == "embedding"
    refusal = "--mmproj is for a chat model, and search is an embedding model"
    with pytest.raises(ModelError, match=refusal):
        budget.plan_budget(named, Machine(GIB), None)
    with pytest.raises(ModelError, match=refusal), load_model(named):
        pass


WITHOUT_LIBRARY = """
import sys
from fastapi.testclient import TestClient
from proxy.api.app import create_app
from proxy.core.settings import ModelSettings, ServerSettings
from proxy.runtime.opening import load_model
from proxy.runtime.spec import fetch_spec

with load_model(fetch_spec(sys.argv[1], ModelSettings(512, threads=1, cache_disk=0))) as model:
    with TestClient(create_app(model, ServerSettings()), "http://localhost") as client:
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        answer = client.post("/v1/chat/completions", json=body)
        print(answer.status_code, client.get("/props").json()["modalities"]["vision"])
"""


def test_an_install_without_libmtmd_serves_text(tmp_path, spec, monkeypatch):
    """The variable makes llama-cpp-python look for the library in a folder that lacks it."""
    write_projector(tmp_path / "mmproj.gguf")
    monkeypatch.setenv("MTMD_CPP_LIB", str(tmp_path))
    command = [sys.executable, "-c", WITHOUT_LIBRARY, spec().local.path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.stdout == "200 False\n", done.stderr
    assert "takes only text: this build of llama.cpp has no usable libmtmd" in done.stderr
