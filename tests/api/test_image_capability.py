"""Every list of models says whether a model takes images."""

from dataclasses import replace

import pytest
from fastapi.testclient import TestClient

from proxy.api.app import create_app
from proxy.core.settings import ModelSettings, ServerSettings
from proxy.runtime.model import LoadedModel
from tests.scripted import ScriptedDriver, vocabulary_for


@pytest.mark.parametrize("projector", ["mmproj.gguf", ""])
def test_each_list_follows_the_projector(projector):
    driver = ScriptedDriver("Hi", words=vocabulary_for("hermes", True))
    driver.info = replace(driver.info, projector=projector)
    app = create_app(LoadedModel(driver, ModelSettings(format="hermes")), ServerSettings())
    client = TestClient(app, base_url="http://localhost")
    listed = client.get("/v1/models").json()["data"][0]
    said = [
        "image" in listed["architecture"]["input_modalities"],
        listed["capabilities"]["image_input"]["supported"],
        client.get("/props").json()["modalities"]["vision"],
        "vision" in client.get("/api/tags").json()["models"][0]["capabilities"],
        "vision" in client.post("/api/show", json={"model": listed["id"]}).json()["capabilities"],
    ]
    assert said == [bool(projector)] * 5
