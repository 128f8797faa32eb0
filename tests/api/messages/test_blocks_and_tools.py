import anthropic
import pytest
from anthropic.tools.memory import BetaLocalFilesystemMemoryTool

from tests.api.sdks import anthropic_client, repairs
from tests.serving import HELLO, Served, hermes

TOOL = {"name": "find_bird", "input_schema": {"type": "object"}}
USE = {"type": "tool_use", "id": "a", "name": "find_bird", "input": {}}
SEARCH_RESULT = {
    "type": "search_result",
    "source": "https://example.org/terns",
    "title": "Terns",
    "content": [{"type": "text", "text": "They dive."}, {"type": "text", "text": "They migrate."}],
}
DOCUMENT = {
    "type": "document",
    "title": "Notes",
    "context": "From May.",
    "source": {"type": "content", "content": [{"type": "text", "text": "Two terns."}]},
}


def create(served, messages=HELLO, **fields):
    asked = {"model": "any", "max_tokens": 400, "messages": messages} | fields
    return anthropic_client(served).beta.messages.create(**asked)


def in_a_message(*blocks):
    return [{"role": "user", "content": list(blocks)}]


def in_a_result(*blocks):
    result = {"type": "tool_result", "tool_use_id": "a", "content": list(blocks)}
    return [*HELLO, {"role": "assistant", "content": [USE]}, *in_a_message(result)]


@pytest.mark.parametrize("placed", [in_a_message, in_a_result])
@pytest.mark.parametrize(
    ("block", "seen"),
    [
        (SEARCH_RESULT, "Search result: Terns\nSource: https://example.org/terns\nThey dive.\nThey migrate."),
        (DOCUMENT, "Document: Notes\nContext: From May.\nTwo terns."),
    ],
)  # fmt: skip
def test_search_results_and_documents_reach_the_model(placed, block, seen):
    served = Served("Hi")
    assert repairs(create(served, placed(block))) == []
    assert seen in served.driver.prompt()
    cited = create(served, placed(block | {"citations": {"enabled": True}}))
    assert [kind for kind, _ in repairs(cited)] == ["skipped-field"]


def test_a_pdf_is_refused_in_a_message_and_reported_in_a_result():
    pdf = {"type": "document", "source": {"type": "url", "url": "https://example.org/a.pdf"}}
    with pytest.raises(anthropic.BadRequestError, match=r"content\[0\].source .* document input"):
        create(Served("Hi"), in_a_message(pdf))
    assert [kind for kind, _ in repairs(create(Served("Hi"), in_a_result(pdf)))] == [
        "skipped-input"
    ]


def test_a_tools_examples_reach_the_model():
    served = Served("Hi")
    create(served, tools=[TOOL | {"description": "Finds.", "input_examples": [{"q": "skua"}]}])
    assert r"Finds.\nExample input: {\"q\": \"skua\"}" in served.driver.prompt()


@pytest.mark.parametrize(
    ("kind", "name", "arguments"),
    [
        ("bash_20250124", "bash", {"command": "ls -l"}),
        ("bash_20241022", "bash", {"restart": True}),
        ("text_editor_20250124", "str_replace_editor", {"command": "undo_edit", "path": "a"}),
        ("text_editor_20241022", "str_replace_editor", {"command": "insert", "path": "a", "insert_line": 1, "new_str": "b"}),
        ("text_editor_20250728", "str_replace_based_edit_tool", {"command": "insert", "path": "a", "insert_line": 1, "insert_text": "b"}),
        ("text_editor_20250429", "str_replace_based_edit_tool", {"command": "view", "path": "a", "view_range": [1, -1]}),
        ("memory_20250818", "memory", {"command": "rename", "old_path": "a", "new_path": "b"}),
        ("wait_20261101", "wait", {"timeout_seconds": 5}),
    ],
)  # fmt: skip
def test_a_tool_that_the_client_runs_is_defined_with_its_versions_parameters(kind, name, arguments):
    served = Served(hermes(name, **arguments))
    answer = create(served, tools=[{"type": kind, "name": name, "strict": True}])
    assert [(block.name, block.input) for block in answer.content] == [(name, arguments)]
    assert repairs(answer) == []
    assert all(f'"{key}"' in served.driver.prompt() for key in arguments)


def test_the_official_memory_tool_runs_our_calls(tmp_path):
    note = {"path": "/memories/a.md"}
    served = Served(
        hermes("memory", command="create", **note, file_text="One tern.\n"),
        hermes("memory", command="insert", **note, insert_line=1, insert_text="One skua."),
        hermes("memory", command="view", **note),
        "Done.",
    )
    tools = [BetaLocalFilesystemMemoryTool(base_path=str(tmp_path))]
    runner = anthropic_client(served).beta.messages.tool_runner
    runner(model="any", max_tokens=400, messages=HELLO, tools=tools).until_done()
    assert (tmp_path / "memories" / "a.md").read_text().split("\n")[:2] == [
        "One tern.",
        "One skua.",
    ]
    assert "One skua." in served.driver.prompt().rpartition("</tool_call>")[2]


def test_a_tool_is_added_and_removed_in_mid_conversation():
    def change(kind, tool):
        return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": tool}]}

    served, tools = Served(hermes()), [TOOL | {"name": "now"}]
    added = [*HELLO, change("addition", {"type": "tool_definition", "definition": TOOL})]
    assert create(served, added, tools=tools).content[0].name == "find_bird"
    assert "find_bird" not in served.driver.prompt(0).partition("Hello")[0]
    removed = [*added, change("removal", {"type": "tool_reference", "name": "find_bird"})]
    answer = create(served, removed, tools=tools)
    assert "find_bird" not in [block.name for block in answer.content if block.type == "tool_use"]


def test_a_system_message_is_cleared_at_the_next_user_message():
    served = Served("Hi")
    brief = {"role": "system", "content": "Be brief.", "clear_at": "next_user_message"}
    create(served, [*HELLO, brief])
    create(served, [*HELLO, brief, {"role": "assistant", "content": "Hi"}, *HELLO])
    assert ["Be brief." in served.driver.prompt(at) for at in (0, 1)] == [True, False]


def test_no_tokens_asks_only_for_the_prompt_to_be_evaluated():
    served = Served(hermes())
    asked = {"model": "any", "max_tokens": 0, "messages": HELLO, "tools": [TOOL]}
    client = anthropic_client(served)
    with client.messages.stream(**asked) as stream:
        answers = [stream.get_final_message(), client.messages.create(**asked)]
    for answer in answers:
        assert (answer.content, answer.stop_reason, answer.usage.output_tokens) == ([], "max_tokens", 0)  # fmt: skip
    client.messages.create(**asked | {"max_tokens": 100})
    assert served.driver.jobs[0].tokens == served.driver.jobs[-1].tokens


@pytest.mark.parametrize(
    ("max_tokens", "reason"), [(20, "max_tokens"), (500, "model_context_window_exceeded")]
)
def test_a_full_context_is_told_from_the_token_limit(max_tokens, reason):
    client = anthropic_client(Served("0123456789abcdefghijklmnopqrstuvwxyz" * 4, driver={"context": 60}))  # fmt: skip
    asked = {"model": "any", "max_tokens": max_tokens, "messages": HELLO}
    with client.messages.stream(**asked) as stream:
        assert stream.get_final_message().stop_reason == reason
    assert client.messages.create(**asked).stop_reason == reason


def test_the_model_list_has_all_that_the_official_client_knows():
    client = anthropic_client(Served("Hi", driver={"context": 4096}))
    (model,) = client.models.list()
    assert (model.type, model.display_name, model.max_input_tokens) == ("model", "scripted", 4096)
    assert model.capabilities.structured_outputs.supported
    assert not model.capabilities.image_input.supported
    assert client.models.retrieve("any") == model
    assert client.beta.models.retrieve("any").created_at == model.created_at


def test_references_cannot_multiply_a_definition_without_bound():
    references = [{"type": "tool_reference", "tool_name": "find_bird"}] * 100
    tools = [TOOL | {"description": "x" * (1 << 20), "defer_loading": True}]
    with pytest.raises(anthropic.BadRequestError, match="shown in the history at over 32 MiB"):
        create(Served("Hi"), in_a_result(*references), tools=tools)
