import json

import pytest

from proxy.core.errors import ModelError
from proxy.models.hub import client as hub
from proxy.models.resolve import resolve
from tests.disk import write

DEFAULT, LARGE, SPACED = "m-Q4_K_M.gguf", "m-Q8_0.gguf", "old files/m+ Q2_K.gguf"
PARTS = [f"BF16/m-BF16-0000{part}-of-00002.gguf" for part in (1, 2)]
NAMES = ["README.md", DEFAULT, LARGE, SPACED, *PARTS, "MTP/m-Q8_0.gguf"]
PAGE = "https://huggingface.co/owner/name"


@pytest.mark.parametrize(
    ("pasted", "file", "revision"),
    [
        (" owner/name\n", DEFAULT, None),
        ("hf.co/owner/name", DEFAULT, None),
        ("hf.co/owner/name:latest", DEFAULT, None),
        ("hf.co/owner/name:q8_0", LARGE, None),
        ("HuggingFace.co/owner/name:Q8_0", LARGE, None),
        (f"hf.co/owner/name:{LARGE}", LARGE, None),
        (f"hf.co/owner/name/{LARGE}", LARGE, None),
        ("http://www.huggingface.co/owner/name/", DEFAULT, None),
        (f"{PAGE}.git", DEFAULT, None),
        (f"{PAGE}%3AQ8_0", LARGE, None),
        (f"{PAGE}?local-app=llama.cpp#use", DEFAULT, None),
        (f"{PAGE}?tracking={'x' * 300}", DEFAULT, None),
        (f"{PAGE}/discussions/3", DEFAULT, None),
        (f"{PAGE}/tree/main", DEFAULT, None),
        (f"{PAGE}/tree/main:Q8_0", LARGE, None),
        (f"{PAGE}/tree/main/BF16/", PARTS[0], None),
        (f"{PAGE}/tree/v1.0", DEFAULT, "v1.0"),
        (f"{PAGE}/blob/main/README.md", DEFAULT, None),
        (f"{PAGE}/blob/main/{PARTS[1]}", PARTS[0], None),
        (f"{PAGE}/blob/main/MTP/m-Q8_0.gguf", "MTP/m-Q8_0.gguf", None),
        (f"{PAGE}/blob/refs%2Fpr%2F3/{LARGE}", LARGE, "refs/pr/3"),
        (f"{PAGE}/resolve/refs/pr/3/{LARGE}", LARGE, "refs/pr/3"),
        (f"{PAGE}/resolve/0123abc/{LARGE}?download=true", LARGE, "0123abc"),
        (f"{PAGE}/resolve/main/old%20files/m%2B%20Q2_K.gguf", SPACED, None),
        (f"{PAGE}?show_file_info={LARGE}", LARGE, None),
        (f"{PAGE}/tree/dev/BF16?show_file_info={PARTS[0].replace('/', '%2F')}", PARTS[0], "dev"),
        (f"https://mirror.example/hub/owner/name/blob/main/{LARGE}", LARGE, None),
        (f"hf://owner/name@dev/{LARGE}", LARGE, "dev"),
        ("hf://owner/name/BF16", PARTS[0], None),
        (f"owner/name/{LARGE}", LARGE, None),
        (f"owner/name/{PARTS[1]}", PARTS[0], None),
        ("owner/name/M-bf16-00001-of-00002.gguf", PARTS[0], None),
        (f"owner/name/resolve/main/{LARGE}", LARGE, None),
        ("owner/name@dev:Q8_0", LARGE, "dev"),
    ],
)
def test_what_people_paste_is_fetched_once(tmp_path, fake_hub, monkeypatch, pasted, file, revision):
    monkeypatch.setenv("HF_ENDPOINT", "https://mirror.example/hub/")
    fake_hub.names = NAMES
    resolve("owner/name@other", tmp_path)  # which must not be taken for what is asked next
    paths = [resolve(pasted, tmp_path).path for _ in range(2)]
    assert paths == [fake_hub.place(file, revision)] * 2
    assert fake_hub.listed == 2


def test_a_url_is_served_under_a_short_name(tmp_path, fake_hub):
    fake_hub.names = NAMES
    pasted = ("owner/name:q8_0", f"{PAGE}/tree/main", f"{PAGE}/blob/main/{PARTS[1]}")
    names = [resolve(text, tmp_path).name for text in pasted]
    assert names == ["owner/name:q8_0", "owner/name", "m-BF16"]


@pytest.mark.parametrize(
    ("pasted", "cause"),
    [
        ("https://huggingface.co/owner", "not the page or the file of a model"),
        ("hf.co/datasets/owner/name", "not the page or the file of a model"),
        ("https://other.example/owner/name/m.gguf", "no such model"),
        ("https://huggingface.co.example/owner/name", "no such model"),
        ("./owner/name/m.gguf", "no such model"),
        ("folder/m.gguf", "no such model"),
        ("some/local/folder", "no such model"),
        ("~nobody-at-all/m.gguf", "no such model"),
        ("some/folder/m.gguf", "no such model: .* is not a file, and the hub refused"),
        ("owner/name/gone.gguf", f"no file gone.gguf; it has {LARGE}, {DEFAULT}"),
        (f"{PAGE}/blob/main/../../m.gguf", "has no file"),
        (f"{PAGE}/tree/main/gone", "owner/name/gone holds neither"),
        (f"{PAGE}/tree/main/MTP", "only draft heads"),
    ],
)
def test_a_wrong_address_names_its_cause(tmp_path, fake_hub, pasted, cause):
    fake_hub.names = NAMES
    with pytest.raises(ModelError, match=cause):
        resolve(pasted, tmp_path)


@pytest.mark.parametrize("more", [{}, {"confirmed": True, "projector": "", "was_offline": False}])
def test_a_pointer_of_an_earlier_release_is_followed(tmp_path, fake_hub, more):
    path = fake_hub.download("owner/name", [LARGE])[0]
    write(
        tmp_path / "models/owner--name-DEFAULT.json",
        json.dumps({"path": str(path)} | more).encode(),
    )
    assert (resolve("owner/name", tmp_path).path, fake_hub.listed) == (path, 0)


@pytest.mark.parametrize(("cached", "kept"), [("m-Q8_0.gguf", True), ("m-MTP-Q8_0.gguf", False)])
def test_a_choice_made_offline_is_kept_unless_it_may_be_a_draft_head(
    tmp_path, fake_hub, cached, kept
):
    fake_hub.names = [cached, "m-MXFP4.gguf"]
    fake_hub.download("owner/name", [cached])
    found = []
    for fake_hub.online in (False, True):
        found.append(resolve("owner/name", tmp_path).path.name)
    assert found == [cached, cached if kept else "m-MXFP4.gguf"]


def test_offline_a_cached_head_gives_way_to_a_cached_model_or_an_error(tmp_path, fake_hub):
    fake_hub.names = ["mtp-m-Q8_0.gguf", "m-MXFP4.gguf"]
    fake_hub.download("owner/name", ["mtp-m-Q8_0.gguf"])
    fake_hub.online = False
    with pytest.raises(hub.HubError, match="refused"):
        resolve("owner/name", tmp_path)
    fake_hub.place("m-MXFP4.gguf").write_bytes(b"GGUF")
    assert resolve("owner/name", tmp_path).path.name == "m-MXFP4.gguf"


def test_safetensors_are_converted_when_the_only_gguf_file_is_a_companion(tmp_path, fake_hub):
    fake_hub.names = ["model.safetensors", "imatrix.gguf"]
    with pytest.raises(ModelError, match=r"has no config\.json"):
        resolve("owner/name", tmp_path)


def test_the_hubs_cache_is_listed_by_revision(tmp_path, monkeypatch):
    repository, commits = tmp_path / "models--owner--name", ("a" * 40, "b" * 40)
    for commit, name in zip(commits, (DEFAULT, PARTS[0]), strict=True):
        (repository / "snapshots" / commit / name).parent.mkdir(parents=True)
        (repository / "snapshots" / commit / name).write_bytes(b"GGUF")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commits[0])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(
        "huggingface_hub.utils._cache_manager.HF_HUB_CACHE", str(tmp_path), raising=False
    )
    listed = [hub.cached_files("owner/name", revision) for revision in (None, commits[1], "dev")]
    assert listed == [[DEFAULT], [PARTS[0]], []]
