import pytest

from sv_backend import SetupError
from sv_backend.bench.prompt_files import read_prompts


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "a, é\nb"),
        ("p.txt", "\ufeffa, é \r\n\r\nb\r\n"),
        ("p.jsonl", '{"prompt": "a, é"}\n\n{"Question": "b", "answer": "c"}\n'),
        ("p.txt", '{"turns": ["a, é", "more"]}\r\n{"text": "b"}'),
        ("p.json", '[\n "a, é",\n {"prompt": "b"}\n]'),
    ],
)
def test_forms_of_one_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_prompts(tmp_path / name) == ["a, é", "b"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("p.txt", b"\n \n", "holds no prompts"),
        ("p.txt", "é".encode("cp1252"), "save it as UTF-8"),
        ("p.txt", "hi".encode("utf-16-le"), "save it as UTF-8"),
        ("p.jsonl", b'{"prompt": "a"}\n\n{"prompt": ', "line 3 is not valid JSON"),
        ("p.jsonl", b'{"input": "a"}', "line 1 has no prompt"),
    ],
)
def test_unreadable_files_name_the_cause(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SetupError, match=words):
        read_prompts(tmp_path / name)
