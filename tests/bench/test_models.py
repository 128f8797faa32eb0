import json

import pytest

from proxy.api.chat import ChatBody
from proxy.api.http.bodies import validated
from proxy.bench import local
from proxy.bench.models import calls
from proxy.bench.models.rates import wilson
from tests.bench.saved import results
from tests.serving import Served, hermes, listening


def test_the_interval_is_wilsons():
    assert wilson(8, 10) == pytest.approx((0.490, 0.943), abs=0.001)


def test_a_run_on_bfcls_files_goes_on_after_an_interruption(command, tmp_path, monkeypatch):
    function = {
        "name": "m.f",
        "parameters": {
            "type": "dict",
            "properties": {"x": {"type": "float"}, "type": {"type": "any"}},
        },
    }
    (tmp_path / "possible_answer").mkdir()
    tasks = [
        {"id": str(i), "question": [[{"role": "user", "content": "a"}]], "function": [function]}
        for i in range(4)
    ]
    (tmp_path / "BFCL_v4_simple_python.json").write_text("\n".join(map(json.dumps, tasks)))
    answers = [{"id": str(i), "ground_truth": [{"m.f": {"x": [i]}}]} for i in range(4)]
    (tmp_path / "possible_answer" / "BFCL_v4_simple_python.json").write_text(
        "\n".join(map(json.dumps, answers))
    )
    served, measure = Served(hermes("m_f", x=2)), calls._measure

    def interrupted(*arguments):
        if len(served.driver.jobs) == 3:
            raise KeyboardInterrupt
        return measure(*arguments)

    with listening(served.app) as url:
        with monkeypatch.context() as patch:
            patch.setattr(calls, "_measure", interrupted)
            assert command("bench", "models", url, "--bfcl", tmp_path)[0] != 0
        status, shown = command("bench", "models", url, "--bfcl", tmp_path)
    assert (status, len(served.driver.jobs), "1/4 25%" in shown, "Berkeley" in shown) == (
        0,
        4,
        True,
        True,
    )
    assert [result["task"] for result in results("models") if result["right"]] == ["2"]


def test_a_local_model_is_compared_in_three_modes(command, tiny):
    assert (
        command("bench", "models", tiny, "--sample", 5, "--max-tokens", 4, "--threads", 1)[0] == 0
    )
    assert len({(result["mode"], result["category"]) for result in results("models")}) == 3 * 5


def test_stable_prefix_is_compared_on_tasks_with_a_system_text(command, tiny, monkeypatch):
    prompts, ask = [], local.ask

    def recorded(model, body):
        request = validated(body, ChatBody).translated()[0]
        prompts.append(model.prompt_encoder.render(request).text)
        return ask(model, body)

    monkeypatch.setattr(local, "ask", recorded)
    flags = ("--category", "system", "--category", "single", "--sample", 2, "--max-tokens", 1)
    status, shown = command("bench", "models", tiny, "--stable-prefix", *flags, "--threads", 1)
    assert (status, "stable prefix against constraint" in " ".join(shown.split())) == (0, True)
    assert {result["mode"] for result in results("models")} == {"constraint", "stable prefix"}
    assert len(set(prompts)) == 4
