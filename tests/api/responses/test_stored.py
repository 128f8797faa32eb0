import openai
import pytest

from tests.api.sdks import openai_client
from tests.serving import Served, hermes

TOOL = {"type": "function", "name": "find_bird", "parameters": {}, "strict": False}


def test_a_response_is_fetched_as_it_was_sent_until_it_is_deleted():
    served = Served("<think>Hm.</think>A tern.")
    responses = openai_client(served).responses
    first = responses.create(model="any", input="Hello", metadata={"a": "b"})
    with responses.stream(model="any", input="More", previous_response_id=first.id) as stream:
        second = stream.get_final_response()
    assert responses.retrieve(first.id) == first
    assert responses.retrieve(second.id).output_text == "A tern."
    responses.delete(first.id)
    for use in (responses.retrieve, responses.delete, responses.input_items.list):
        with pytest.raises(openai.NotFoundError, match="deleted"):
            use(first.id)
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        responses.create(model="any", input="More", previous_response_id=first.id)
    responses.create(model="any", input="Again", previous_response_id=second.id)
    assert "Hello" in served.driver.prompt()


def test_a_response_that_was_not_stored_is_not_found():
    responses = openai_client(Served("Hi")).responses
    with pytest.raises(openai.NotFoundError, match="not stored"):
        responses.retrieve(responses.create(model="any", input="Hello", store=False).id)


def test_input_items_are_listed_in_full_and_in_pages():
    served = Served(hermes(q="tern"), "Done.")
    responses = openai_client(served).responses
    start = [
        {"role": "developer", "content": "Be kind."},
        {"role": "assistant", "content": "Ready.", "id": "twice"},
        {"role": "user", "content": [{"type": "input_text", "text": "Hello"}], "id": "twice"},
    ]
    first = responses.create(model="any", input=start, tools=[TOOL])
    result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "Seen."}
    id = responses.create(model="any", input=[result], previous_response_id=first.id).id
    items = list(responses.input_items.list(id, order="asc", limit=2))
    assert [item.type for item in items] == [*["message"] * 3, "function_call", result["type"]]
    assert [item.content[0].text for item in items[:3]] == ["Be kind.", "Ready.", "Hello"]
    assert list(responses.input_items.list(id, limit=3)) == items[::-1]
    assert responses.input_items.list(id, limit=5).has_more is False
    responses.create(model="any", input=[{"id": items[2].id}])
    assert served.driver.prompt().startswith("<|im_start|>user\nHello")


@pytest.mark.parametrize(
    ("query", "param"),
    [
        ("/input_items?limit=0", "limit"),
        ("/input_items?order=up", "order"),
        ("/input_items?after=msg_x", "after"),
        ("?stream=true", "stream"),
    ],
)
def test_a_bad_query_is_refused_by_name(query, param):
    served = Served("Hi")
    id = served.post("/v1/responses", json={"input": "Hello"}).json()["id"]
    response = served.get(f"/v1/responses/{id}{query}")
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_input_tokens_are_those_of_the_request():
    responses = openai_client(Served("Hi")).responses
    first = responses.create(model="any", input="Hello")
    asked = {"model": "any", "input": "More", "tools": [TOOL], "previous_response_id": first.id}
    counted = responses.input_tokens.count(**asked)
    assert counted.input_tokens == responses.create(**asked).usage.input_tokens
