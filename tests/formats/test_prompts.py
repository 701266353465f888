import json

import pytest

from moescope.errors import MoescopeError
from moescope.formats.prompts import read_prompts

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.fixture
def read(tmp_path):
    def read(name, text):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_prompts(tmp_path / name)

    return read


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", "Où?\n[two]"),
        ("p.txt", "\ufeffOù? \r\n\r\n[two]\r\n"),
        ("p.jsonl", '{"prompt": "Où?"}\n{"text": "[two]", "id": 7}\n'),
        ("p.jsonl", '\ufeff{"Prompt": "O\\u00f9?"}\r\n\r\n"[two]"\r\n'),
        ("p.txt", '{"prompt": "Où?"}\n{"prompt": "[two]"}\n'),
        ("p.json", '[\n "Où?",\n {"prompt": "[two]"}\n]'),
    ],
)
def test_prompts_read_the_same_however_they_were_saved(read, name, text):
    assert read(name, text) == ["Où?", "[two]"]


@pytest.mark.parametrize(
    "entry",
    [
        CHAT,
        {"messages": CHAT},
        {"custom_id": "1", "body": {"model": "m", "messages": CHAT}},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, CHAT[1]]},
    ],
)
def test_chats_become_messages(read, entry):
    assert read("p.jsonl", json.dumps(entry)) == [CHAT]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("p.txt", "", "no prompts"),
        ("p.txt", "secret".encode("utf-16"), "save it as UTF-8"),
        ("p.csv", "prompt\nsecret", "a table"),
        ("p.jsonl", '{"text": "a"}\n{"text": "secret', "line 2: Unterminated"),
        ("p.jsonl", '{"text": "a"}\n\n{"question": "secret"}', "line 3 needs a string"),
        ("p.jsonl", '[{"role": "user", "content": [{"image_url": "secret"}]}]', "not text"),
    ],
)
def test_a_bad_file_is_refused_without_quoting_a_prompt(read, name, text, cause):
    with pytest.raises(MoescopeError, match=cause) as raised:
        read(name, text)
    assert "secret" not in str(raised.value)
