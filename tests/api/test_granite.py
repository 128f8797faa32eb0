"""The main job on a small model that was trained for tools. `make test-models` converts it."""

import json

import ollama
import pytest

from proxy.support.child import serving
from proxy.support.client import Client, ServerError
from tests.common import CASES, ROOT, tool

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(1200)]
AMOUNT = {"type": "integer", "maximum": 400}


@pytest.fixture(scope="module")
def client():
    if not (path := next(ROOT.glob(".models/granite/*.gguf"), None)):
        pytest.skip("run `make test-models` first")
    with serving(path, "--cache-disk", 0, "--ctx-size", 4096) as server:
        yield Client(server.url)


def asking(question, **fields):
    return {"messages": [{"role": "user", "content": question}], "temperature": 0} | fields


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_an_email_that_was_sent_is_not_sent_again(client, choice):
    body = json.loads((CASES / "second-email.json").read_text()) | {"tool_choice": choice}
    answer = client.ask(body)
    assert "send_email" not in str(answer.calls)
    assert choice == "required" or json.loads(answer.text)["success"]


def test_a_price_is_never_cut_to_its_maximum(client):
    schema = tool("a", ["price"], price=AMOUNT)["function"]["parameters"]
    wanted = {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}
    with pytest.raises(ServerError, match="3200 is greater than the maximum of 400"):
        client.ask(asking("The piano costs 3200 euros. What is its price?", response_format=wanted))


def test_a_withheld_call_is_explained(client):
    pay = tool("pay", ["to", "amount"], to="string", amount=AMOUNT)["function"] | {"strict": True}
    answer = client.ask(asking("Pay Ann 2500.", tools=[pay]))
    assert (answer.calls, "400" in answer.text) == ([], True)


def test_it_fills_in_the_middle(client):
    asked = {"prompt": "def add(a, b):\n    result = ", "suffix": "\n    return result\n"}
    with ollama.Client(client.url, trust_env=False) as own:
        answer = own.generate("local", options={"temperature": 0, "num_predict": 30}, **asked)
    assert (answer.response.splitlines()[0], answer.done_reason) == ("a + b", "stop")
