"""Which files are taken for a model's vision projector, by their names and places."""

import json

import pytest

from proxy.core.errors import InputError
from proxy.models.hub import client as hub
from proxy.models.projectors import Candidates, agreement, find_projectors, published_projector
from proxy.models.resolve import resolve
from tests.models.ollama_store import LIBRARY, add

MODEL, PROJECTOR = "m-7B-Q4_K_M.gguf", "mmproj-F16.gguf"


@pytest.mark.parametrize(
    ("projector", "model", "agrees"),
    [
        ("mmproj-gemma-3-4b-it-f16.gguf", "google_gemma-3-4b-it-Q4_K_M.gguf", True),
        ("Qwen3.5-9B.mmproj-Q8_0.gguf", "Qwen3.5-9B.i1-IQ4_XS.gguf", True),
        ("Qwen2.5 VL 7B Instruct", "Qwen2.5-VL-7B-Instruct-UD-Q4_K_XL-00001-of-00002.gguf", True),
        ("llava-v1.5-7b-mmproj-model-f16.gguf", "llava-v1.5-7b-Q4_K.gguf", True),
        ("mmproj-Qwen3.5-9B-BF16.gguf", "Huihui-Qwen3.5-9B-abliterated.gguf", True),
        ("mmproj-Qwen3-VL-8B-F16.gguf", "Qwen3-8B-Q4_K_M.gguf", False),
        ("mmproj-Qwen3.gguf", "Qwen3.5-9B.gguf", False),
        ("mmproj-gemma-3-2b.gguf", "gemma-3-12b.gguf", False),
        ("llava-llama-3-8b-mmproj-f16.gguf", "llama-3-8b-Q8_0.gguf", False),
        ("mmproj-model-f16.gguf", "ggml-model-f16.gguf", False),
    ],
)
def test_a_projectors_name_must_be_part_of_the_models(projector, model, agrees):
    assert bool(agreement([projector], [model])) == agrees


@pytest.mark.parametrize(
    ("model", "others", "chosen"),
    [
        (MODEL, "mmproj-BF16 mmproj-F16 mmproj-F32", "mmproj-F16"),
        (MODEL, "mmproj-F32 mmproj-Q8_0 mmproj-Q4_0", "mmproj-Q8_0"),
        (f"Q4_K_M/{MODEL}", "Q8_0/m-7B-Q8_0 mmproj/m-7B-f16", "mmproj/m-7B-f16"),
        (MODEL, "m-7B-Q8_0 mmproj-base-F16", "mmproj-base-F16"),
        (MODEL, "m-2B-Q4_K_M mmproj-m-2B-F16 m-7B.mmproj-F32", "m-7B.mmproj-F32"),
        (MODEL, "m-2B-Q4_K_M mmproj-m-2B-F16", None),
        (f"7B/{MODEL}", "2B/m-2B-Q4_K_M 2B/mmproj-F16", None),
    ],
)
def test_one_projector_is_chosen_from_a_repository(model, others, chosen):
    names = [model, "README.md", *(f"{name}.gguf" for name in others.split())]
    assert published_projector(model, names) == (chosen and f"{chosen}.gguf")


@pytest.fixture
def found(tmp_path):
    def run(model, mmproj=None, **options):
        return find_projectors(resolve(str(model), tmp_path), mmproj, tmp_path, **options)

    return run


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"GGUF")


@pytest.mark.parametrize("model", [MODEL, f"Q4_K_M/{MODEL}"])
def test_a_file_and_its_folder_lead_to_the_same_projectors(tmp_path, found, model):
    folder = tmp_path / "weights"
    write(folder, model, "m-7B-Q8_0.gguf", "mmproj-BF16.gguf", PROJECTOR, "../mmproj-m-7B.gguf")
    expected = Candidates((folder / PROJECTOR, folder / "mmproj-BF16.gguf"), "own folder")
    assert found(folder) == found(folder / model) == expected
    write(folder, "other-Q8_0.gguf")
    assert found(folder / model).source == "shared folder"


def test_the_flag_names_a_file_or_none(tmp_path, found):
    write(tmp_path, MODEL, PROJECTOR, "own.gguf")
    own, text = tmp_path / "own.gguf", tmp_path / "text.gguf"
    text.write_text("Not found")
    assert found(tmp_path / MODEL, str(own)) == Candidates((own,), "flag")
    assert found(tmp_path / MODEL, "none").files == ()
    for wrong, cause in [(tmp_path, "is not a file"), (text, "is not a GGUF file")]:
        with pytest.raises(InputError, match=f"--mmproj.* {cause}"):
            found(tmp_path / MODEL, str(wrong))


def test_a_repositorys_projector_is_downloaded_once_and_not_with_none(fake_hub, found):
    fake_hub.names = [MODEL, "mmproj-F32.gguf", PROJECTOR]
    assert found("owner/name", "none").files == ()
    assert fake_hub.cached_files("owner/name") == [MODEL]
    expected = Candidates((fake_hub.place(PROJECTOR),), "publisher")
    assert found("owner/name") == expected
    fake_hub.online, asked = False, fake_hub.listed
    assert (found("owner/name"), fake_hub.listed) == (expected, asked)
    assert fake_hub.cached_files("owner/name") == [MODEL, PROJECTOR]


def test_a_repository_without_one_is_not_asked_again(fake_hub, found):
    fake_hub.names = [MODEL]
    found("owner/name")
    asked = fake_hub.listed
    assert (found("owner/name", ask_again=True).files, fake_hub.listed) == ((), asked)


def test_an_earlier_download_waits_for_an_unreachable_hub_only_once(tmp_path, fake_hub, found):
    fake_hub.names, fake_hub.online = [MODEL, PROJECTOR], False
    write(fake_hub.place(""), MODEL)
    write(tmp_path, pointer := "models/owner--name-DEFAULT.json")
    earlier = {"path": str(fake_hub.place(MODEL)), "confirmed": True}
    (tmp_path / pointer).write_text(json.dumps(earlier))
    assert [found("owner/name").files for _ in range(2)] == [(), ()]
    assert fake_hub.listed == 1
    fake_hub.online = True
    assert found("owner/name", ask_again=True).files == (fake_hub.place(PROJECTOR),)


def test_offline_another_programs_download_is_found(fake_hub, found):
    fake_hub.names, fake_hub.online = [MODEL, PROJECTOR], False
    write(fake_hub.place(""), MODEL, PROJECTOR)
    assert found("owner/name").files == (fake_hub.place(PROJECTOR),)


def test_a_failed_download_is_a_warning_and_is_tried_again(fake_hub, found, monkeypatch, caplog):
    def refuse(*_):
        raise hub.HubError("the connection broke")

    fake_hub.names = [MODEL, PROJECTOR]
    found("owner/name", "none")
    with monkeypatch.context() as broken:
        broken.setattr(hub, "download", refuse)
        assert found("owner/name").files == ()
    assert f"{PROJECTOR} could not be downloaded: the connection broke" in caplog.text
    assert found("owner/name").files == (fake_hub.place(PROJECTOR),)


def test_ollamas_projector_layer_is_found(tmp_path, found):
    add(tmp_path / "home/.ollama/models", f"{LIBRARY}/tiny/8b", b"GGUF weights")
    candidates = found("tiny:8b")
    assert [path.read_bytes() for path in candidates.files] == [b"GGUF other"]
    assert candidates.source == "publisher"
