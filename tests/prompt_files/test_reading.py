import csv
import io
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sv_backend import SetupError
from sv_backend.prompt_files.reading import as_messages, default_prompts, read_prompts


def read(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_prompts(folder / name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "a, é\nb"),
        ("p.txt", "\ufeffa, é \r\n\r\nb\r\n"),
        ("p.txt", "a, é\rb".encode("utf-16")),
        ("p.jsonl", '{"prompt": "a, é"}\n\n{"Question": "b", "answer": "c"}\n'),
        ("p.txt", '{"turns": ["a, é", "more"]}\r\n{"text": "b"}'),
        ("p.jsonl", '{\n "prompt": "a, é"\n}\n{\n "prompt": "b"\n}'),
        ("p.json", '[\n "a, é",\n {"prompt": "b"}\n]'),
        ("p.json", '{"name": "mine", "prompts": ["a, é", "b"]}'),
        ("p.csv", 'id,prompt\n1,"a, é"\n2,b\n'),
        ("p.csv", '\ufeffMy list;;\r\n\r\nId; Question ;\r\n1;a, é;\r\n;;\r\n2;"b";\r\n'),
        ("p.CSV", "prompt\na, é\nb"),  # one column, from a locale that separates with ";"
        ("p.csv", "sep=|\ntext|id\na, é|1\nb"),
        ("p.txt", 'id\tprompt\r\n1\t"a, é"\r\n2\tb\r\n'.encode("utf-16")),
        ("p.txt", "Prompts\na, é\nb"),
        ("p.txt", 'id,prompt\n1,"a, é"\n2,b'),
        ("p.md", "| id | prompt |\n|---|:--|\n| 1 | a, é |\n| 2 | b |\n"),
        ("p.csv", 'Question\nid,prompt\n1,"a, é"\n2,b\n'),
        ("p.csv", "Text;;\nExported;today;\n\nid;prompt;\n1;a, é;\n2;b;\n"),
        ("p.csv", 'Questions\n\nprompt\n"a, é"\nb'),
        ("p.csv", 'id,kind,prompt\n1,question,"a, é"\n2,text,b\n'),
        ("p.csv", '\ufeffid,prompts\n1,"a, é"\n\ufeffid,prompts\n2,b\n'),
        ("p.csv", '```csv\nprompt\n"a, é"\nb\n```\n'),
        ("p.csv", 'turns,prompt\n2,"a, é"\n1,b'),
        ("p.csv", 'turns\n"[\'a, é\', \'more\']"\n"[""b""]"'),
        ("p.json", '{"question": ["a, é", "b"], "answer": [1, 2], "tags": ["x"]}'),
        ("p.json", '{"id": {"0": 7, "1": 8}, "prompt": {"0": "a, é", "1": "b"}}'),
        ("p.json", '{"columns": ["by", "prompt"], "data": [["x", "a, é"], ["y", "b"]]}'),
        ("p.json", '{"turns": [["a, é", "more"], ["b"]]}'),
        ("p.jsonl", '{"turns": [{"content": "a, é"}]}\n{"turns": 1, "prompt": ["b"]}'),
        ("p.jsonl", '{"custom_id": "1", "body": {"prompt": "a, é"}}\n{"text_input": "b"}'),
    ],
)
def test_forms_of_one_file(tmp_path, name, content):
    assert read(tmp_path, name, content) == ["a, é", "b"]


def test_a_cell_may_be_long_and_span_lines(tmp_path):
    prompt = 'say "x"\n\n' + "y" * 200_000
    assert read(tmp_path, "p.csv", 'prompt\n"{}"\n'.format(prompt.replace('"', '""'))) == [prompt]


@pytest.mark.parametrize(
    "first",
    ['"To be" is from which play?', '"Never closed', '["b", "a"] sorted is', '{"text": 1} as YAML'],
)
def test_a_prompt_may_begin_with_a_quotation_or_a_bracket(tmp_path, first):
    prompts = [first, 'Say "a" twice']
    assert read(tmp_path, "p.txt", "\n".join(prompts)) == prompts
    assert read(tmp_path, "p.tsv", "id\tprompt\n1\t{}\n2\t{}\n".format(*prompts)) == prompts


def test_a_sentence_that_names_a_column_is_a_prompt(tmp_path):
    prompts = ["Compare image, text, audio", "Why; or | how?"]
    assert read(tmp_path, "p.txt", "\n".join(prompts)) == prompts
    assert read(tmp_path, "p.csv", "\n".join(["prompt", *prompts])) == prompts


CELLS = (
    st.lists(st.sampled_from([*'a ,;|\n"[{', "\n\t"]), max_size=6).map("".join).map("Q{}?".format)
)


@pytest.mark.parametrize("separator", ",;\t")
@given(st.lists(CELLS, min_size=1, max_size=4))
def test_what_a_spreadsheet_writes_is_read_back(tmp_path_factory, separator, prompts):
    for rows in ([["prompt"], *zip(prompts)], [["id", "prompt"], *enumerate(prompts)]):
        csv.writer(text := io.StringIO(), delimiter=separator).writerows(rows)
        name = "p.tsv" if separator == "\t" else "p.csv"
        assert read(tmp_path_factory.getbasetemp(), name, text.getvalue()) == prompts


def test_an_instruction_is_followed_by_its_input(tmp_path):
    columns = {"instruction": ["Greet.", "Add."], "input": ["", "2, 5"], "text": ["answer"] * 2}
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    table = 'instruction,input,text\nGreet.,,answer\nAdd.,"2, 5",answer'
    for name, content in (
        ("p.json", json.dumps(rows)),
        ("p.json", json.dumps(columns)),
        ("p.csv", table),
    ):
        assert read(tmp_path, name, content) == ["Greet.", "Add.\n\n2, 5"]

    row = {"instruction": "c", "context": "d", "system": "s", "history": [["a", "b"]]}
    [chat] = read(tmp_path, "p.json", json.dumps(row))
    said = [("system", "s"), ("user", "a"), ("assistant", "b"), ("user", "c\n\nd")]
    assert [(turn["role"], turn["content"]) for turn in chat] == said


def test_a_conversation_keeps_its_system_prompt_and_tool_calls(tmp_path, caplog):
    call = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    chat = [
        {"role": "system", "content": "s"},
        {"role": "user", "content": "Time?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "noon", "tool_call_id": "1"},
        {"role": "user", "content": "Thanks"},
    ]
    sent = [turn | {"content": turn["content"] or None} for turn in chat[1:]]
    body = {"system": "s", "messages": sent, "tools": [{"type": "function"}]}
    assert read(tmp_path, "p.jsonl", json.dumps({"body": body})) == [chat]
    assert "define tools" in caplog.text
    assert read(tmp_path, "p.json", json.dumps({"messages": [chat, chat]})) == [chat, chat]
    assert read(tmp_path, "p.tsv", f"id\tprompt\n1\t{chat}") == [chat]


def test_conversations_end_with_the_users_turn(tmp_path, caplog):
    roles = "system", "user", "assistant", "user", "assistant"
    chat = [{"role": role, "content": f"m{n}"} for n, role in enumerate(roles)]
    parts = [{"role": "user", "content": [{"type": "text", "text": "m1"}]}]
    lines = "\n".join(map(json.dumps, [{"messages": chat}, chat, parts]))
    assert read(tmp_path, "p.jsonl", lines) == [chat[:4], chat[:4], chat[1:2]]
    assert read(tmp_path, "p.json", json.dumps(chat)) == [chat[:4]]

    names = "system", "human", "gpt", "human"
    shared = [{"from": name, "value": f"m{n}", "text": "m"} for n, name in enumerate(names)]
    logs = [{"id": 1, "conversations": turns} for turns in (shared, [], shared[2:3])]
    assert read(tmp_path, "p.json", json.dumps(logs)) == [chat[:2]]
    assert "Skipped 2 conversations" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("p.txt", b"\n \n", "holds no prompts"),
        ("p.txt", "é".encode("cp1252"), "save it as UTF-8"),
        ("p.xlsx", b"PK", "save it as CSV"),
        ("p.jsonl", '{"prompt": "a"}\n\n{"prompt": ', "line 3 is not valid JSON"),
        ("p.json", "[" * 5000, "not valid JSON"),
        ("p.jsonl", '{"input": "a"}', "line 1 has no prompt"),
        ("p.json", '{"prompts": []}', "holds no prompts"),
        ("p.txt", '{"prompt": "a"}\n{"prompt": "b', "line 2 is not valid JSON"),
        ("p.txt", "{'prompt': 'a'}", "double quotes"),
        ("p.json", '[\n"a",\n// old\n"b"]', "line 3 .*'// old'"),
        ("p.json", '{"prompt": "a", "prompt": "b"}', 'repeats "prompt"'),
        ("p.json", '{"prompt": "a", "questions": ["b"]}', 'both "prompt" and "questions"'),
        ("p.json", '[{"prompt": "a", "questions": ["b"]}]', 'both "prompt" and "questions"'),
        ("p.json", '{"prompts": ["a"], "questions": ["b"]}', 'both "prompts" and "questions"'),
        ("p.json", '{"instruction": ["a", "b"], "input": ["c"]}', "differ in length"),
        ("p.json", '{"instruction": "a", "input": ["b", "c"]}', '"input" is not text'),
        ("p.jsonl", '{"prompt": ["a", "b"]}\n{"prompt": "c"}', "line 1 .* several prompts or"),
        ("p.json", '[{"role": "usr", "content": "a"}]', "unknown role 'usr'"),
        ("p.json", '[{"role": "user"}]', "no content"),
        ("p.yaml", "prompts:\n- a", "save it as CSV"),
        ("p.txt", "one\ntwo\0", "line 2 has a NUL"),
        ("p.csv", "Question,Rivers\nid,prompt\n1,Why?", "line 1 or 2 could be the header"),
        ("p.csv", "Question\nid,body\n1,Why?", "line 1 or 2 could be the header"),
        ("p.csv", "Question\nid,prompt\n1,a, b", "line 3 has more cells"),
        ("p.tsv", 'id\tprompt\n1\t"Never closed\n2\tConvert 5"', "line 2 opens a quote"),
        ("p.csv", "prompt,Prompt\na,b", "two columns named prompt"),
        ("p.csv", "messages\n[{'role': 'user'} {}]", "write them as a JSON list"),
        ("p.jsonl", '[{"role": "user", "content": [{"image_url": "x"}]}]', "is not text"),
        ("p.csv", "Why?\nHow?", "in a header row"),
        ("p.csv", "id,prompt\n1,a, b", "line 2 has more cells"),
        ("p.csv", "id,prompt\n1,a\n2,", "line 3 has no prompt"),
        ("p.csv", 'id,prompt\n1,"a\n2,b\n', "quote"),
    ],
)
def test_unreadable_files_name_the_cause(tmp_path, name, content, words):
    with pytest.raises(SetupError, match=words):
        read(tmp_path, name, content)


def test_the_default_prompts_are_distinct():
    assert len(set(filter(None, default_prompts()))) == len(default_prompts()) == 64


ROLES = ["role", "from", "content", "user", "system"]
LAYOUTS = ["prompts", "turns", "messages", "history", "body", "columns", "data", "0"]
WORDS = st.sampled_from(["prompt", "text", "instruction", "input", "", "é", *ROLES, *LAYOUTS])
VALUES = st.recursive(
    WORDS | st.none() | st.integers(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)
PIECES = WORDS | st.sampled_from(',;\t"\r\n[{\ufeff ') | VALUES.map(json.dumps)


@settings(max_examples=200)
@given(
    st.sampled_from(["p.txt", "p.csv", "p.tsv", "p.json"]),
    st.lists(PIECES, max_size=8).map("".join) | VALUES.map(json.dumps) | st.binary(max_size=12),
)
def test_any_file_gives_prompts_or_a_clear_error(tmp_path_factory, name, content):
    with suppress(SetupError):
        for entry in read(tmp_path_factory.getbasetemp(), name, content):
            messages = as_messages(entry)
            assert messages[-1]["role"] == "user"
            assert all(isinstance(message["content"], str) for message in messages)
