import pytest

from proxy.core.errors import InputError
from proxy.support.files import decode, read_json_values, read_text

BOM = "\ufeff"
each_encoding = pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        ("", "utf-8"),
        *((BOM, name) for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")),
    ],
)


@each_encoding
@pytest.mark.parametrize("text", ["", "a", "é", "海鸥 🐦\r\nsecond\rthird\n"])
def test_decoding_drops_the_mark_and_keeps_the_line_endings(mark, encoding, text):
    assert decode((mark + text).encode(encoding), "input") == text


def test_utf_16_opens_without_a_mark():
    assert decode("[1]".encode("utf-16-le"), "input") == "[1]"


@each_encoding
def test_a_file_opens_in_each_encoding(tmp_path, mark, encoding):
    path = tmp_path / "values.jsonl"
    path.write_bytes(f'{mark}"é"\r\n\r\n["🐦"]\r'.encode(encoding))
    assert read_text(path) == '"é"\n\n["🐦"]\n'
    assert list(read_json_values(path)) == [(1, "é"), (3, ["🐦"])]


@pytest.mark.parametrize(
    "data",
    ["first\ncafé\n".encode("latin-1"), "first\nsecond".encode("utf-16")[:-1]],
    ids=["Latin-1", "truncated UTF-16"],
)
def test_bad_bytes_are_reported_with_their_line(data):
    with pytest.raises(InputError, match=r"^notes\.txt:2: not valid UTF-8; save the file as UTF-8"):
        decode(data, "notes.txt")
