import pytest

from proxy.models.hub import client as hub
from proxy.models.ollama import store as ollama


@pytest.fixture(autouse=True)
def no_real_ollama(tmp_path, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(ollama, "SERVICE_STORE", tmp_path / "service")


class FakeHub:
    """One repository, owner/name, whose downloads are laid out as in the hub's cache."""

    def __init__(self, cache):
        self.cache = cache
        self.names = []
        self.online = True
        self.listed = 0

    def list_files(self, repository, revision=None):
        self.listed += 1
        if not self.online or repository != "owner/name":
            raise hub.HubError(f"the hub refused {repository}")
        return self.names

    def cached_files(self, repository, revision=None):
        return [name for name in self.names if self.place(name, revision).exists()]

    def download(self, repository, names, revision=None):
        paths = [self.place(name, revision) for name in names]
        for path in paths:
            assert self.online or path.exists()
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"GGUF")
        return paths

    def place(self, name, revision=None):
        return self.cache / "snapshots" / (revision or "main") / name


@pytest.fixture
def fake_hub(tmp_path, monkeypatch):
    fake = FakeHub(tmp_path / "hub")
    for function in ("list_files", "cached_files", "download"):
        monkeypatch.setattr(hub, function, getattr(fake, function))
    return fake
