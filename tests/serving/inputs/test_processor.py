"""Chat messages, the template's options, and the limits on a prompt."""

import json
import logging

import numpy as np
import pytest
from pydantic import BaseModel
from tokenizers.processors import TemplateProcessing

from sv_backend import RequestError, SamplingParams
from sv_backend.serving.inputs.chat import MAX_DEPTH, MAX_MESSAGES, MAX_REPEATED, MAX_VALUES
from sv_backend.serving.inputs.encoder import Encoder
from sv_backend.serving.inputs.processor import InputProcessor
from sv_backend.startup.loading import Loaded
from tests.toys import EOS, VOCAB, TableRuntime, byte_tokenizer

# Like published templates, it adds content to strings and tests for keys.
TEMPLATE = (
    "{% if tools is not none %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{{ '[' + m.role + ']' + m.content }}"
    "{% if 'tool_calls' in m %}{% set f = m.tool_calls[0].function %}"
    "{{ f.name }}({% for k, v in f.arguments.items() %}{{ k }}={{ v }}{% endfor %}){% endif %}"
    "{{ m.tool_call_id }};{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
    "{% if enable_thinking is false %}[brief]{% endif %}{{ documents[0].text if documents }}"
)
ASK = {"role": "user", "content": "Time?"}
TOOLS = [{"type": "function", "function": {"name": "clock"}}]


def load(template=TEMPLATE, max_len=256, **defaults):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    runtimes = {"target": TableRuntime(np.zeros((1, 1, VOCAB)))}
    return Loaded(runtimes, tokenizer, frozenset([EOS]), 1, max_len, sampling_defaults=defaults)


def render(messages, template=TEMPLATE, max_len=256, **options):
    processor = InputProcessor(load(template, max_len))
    return processor.tokenizer.decode(processor.render_chat(messages, **options))


def call(arguments, **fields):
    function = {"name": "clock", "arguments": arguments}
    calls = [{"id": "c1", "type": "function", "function": function}]
    return {"role": "assistant", "tool_calls": calls, **fields}


def user(content):
    return {"role": "user", "content": content}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


class Reply(BaseModel):
    role: str = "assistant"
    content: str | None = "Noon"
    tool_calls: list | None = None


@pytest.mark.parametrize(
    ("message", "text"),
    [
        (call('{"zone": "UTC"}', content=None), "[assistant]clock(zone=UTC)"),
        (call({"zone": "UTC"}), "[assistant]clock(zone=UTC)"),
        (call("", content="Wait"), "[assistant]Waitclock()"),
        ({"role": "assistant", "content": "Noon", "tool_calls": []}, "[assistant]Noon"),
        ({"role": "assistant", "content": None, "refusal": "No"}, "[assistant]No"),
        (Reply(), "[assistant]Noon"),
        ({"role": "tool", "content": "12:00", "tool_call_id": "c1"}, "[tool]12:00c1"),
        ({"role": "developer", "content": "Be brief"}, "[system]Be brief"),
        (user([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]), "[user]a\nb"),
        (user([]), "[user]"),
    ],
)
def test_messages_as_openai_clients_send_them(message, text):
    before = repr(message)
    assert render([ASK, message]) == f"[user]Time?;{text};[assistant]"
    assert repr(message) == before


def test_a_template_that_knows_the_developer_role_gets_it():
    template = "{{ 'yes' if messages[0].role == 'developer' else 'no' }}"
    assert render([{"role": "developer", "content": ""}], template) == "yes"


def test_the_templates_options():
    assert render([ASK], tools=TOOLS) == f"{json.dumps(TOOLS)}[user]Time?;[assistant]"
    assert render([ASK], tools=[], add_generation_prompt=False) == "[user]Time?;"
    assert render([ASK], continue_final_message=True, add_generation_prompt=False) == "[user]Time?"
    variables = {"enable_thinking": False, "documents": [{"text": "doc"}], "unused": 1}
    assert render([ASK], chat_template_kwargs=variables).endswith("[assistant][brief]doc")
    named = {"default": "plain", "tool_use": "with tools"}
    assert (render([ASK], named), render([ASK], named, tools=TOOLS)) == ("plain", "with tools")


@pytest.mark.parametrize(
    "name",
    [
        "chat_template",
        "tokenize",
        "messages",
        "conversation",
        "conversations",
        "tools",
        "add_generation_prompt",
        "return_assistant_tokens_mask",
        "eos_token",
        "self",
    ],
)
def test_template_variables_cannot_change_the_call(name):
    with pytest.raises(RequestError, match=f"cannot set '{name}'"):
        render([ASK], chat_template_kwargs={name: "{{ 1 }}"})


@pytest.mark.parametrize(
    ("messages", "options", "words"),
    [
        ([], {}, "a list of messages"),
        ("Hi", {}, "a list of messages"),
        ([[ASK]], {}, "a list of messages"),
        ([ASK, {"content": "Hi"}], {}, "Message 1: It has no role"),
        ([{"role": "user", "text": "Hi"}], {}, "neither content nor tool_calls"),
        ([user(7)], {}, "content must be a string"),
        ([user([{"type": "image_url", "image_url": "x" * 10**6}])], {}, "type 'image_url'"),
        ([user([{"type": "text"}])], {}, "needs a string 'text'"),
        ([call("{")], {}, "arguments of 'clock' are not valid JSON"),
        ([call("[" * 10**5)], {}, "arguments of 'clock' are not valid JSON"),
        ([call('{"a": "\\ud800"}')], {}, "not valid Unicode"),
        ([call("[1]")], {}, "template refused"),
        ([ASK | {"tool_calls": [{}]}], {}, 'needs a "function"'),
        ([ASK | {"tool_calls": "clock"}], {}, "tool_calls must be a list"),
        ([ASK], {"tools": TOOLS[0]}, "tools must be a list"),
        ([ASK], {"chat_template_kwargs": ["a"]}, "must map names to values"),
        ([ASK], {"chat_template_kwargs": {"a": print}}, "plain JSON"),
        ([ASK], {"continue_final_message": True}, "set add_generation_prompt to false"),
        ([ASK], {"add_generation_prompt": "no"}, "true or false"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_messages_and_options_are_named_in_one_line(messages, options, words):
    with pytest.raises(RequestError, match=words) as caught:
        render(messages, **options)
    assert "\n" not in str(caught.value)


def test_any_fault_of_a_template_is_the_requests_own():
    with pytest.raises(RequestError, match=r"template refused .* by zero"):
        render([ASK], "{{ 1 // 0 }}")


@pytest.mark.parametrize(
    ("messages", "tools", "words"),
    [
        ([ASK] * (MAX_MESSAGES + 1), None, f"at most {MAX_MESSAGES} messages"),
        ([user("x" * 2**21)], None, "characters, but max_model_len"),
        ([ASK], [{"enum": [0] * MAX_VALUES}], f"more than {MAX_VALUES} values"),
        ([call(json.dumps(nested(MAX_DEPTH)))], None, f"more than {MAX_DEPTH} levels"),
        ([ASK] * 1024, [{"name": "x" * (MAX_REPEATED // 1024)}], "fewer messages or tools"),
    ],
    ids=range(5),
)
def test_input_past_a_limit_never_reaches_the_template(messages, tools, words):
    with pytest.raises(RequestError, match=words):
        render(messages, "{{ raise_exception('reached') }}", 2**15, tools=tools)


def test_a_text_far_too_long_is_refused_before_most_of_it_is_tokenised(monkeypatch):
    encoder, sizes, tokenize = Encoder(byte_tokenizer(), 2**15), [], Encoder._tokenize

    def counting(self, text, add_special_tokens):
        sizes.append(len(text))
        return tokenize(self, text, add_special_tokens)

    monkeypatch.setattr(Encoder, "_tokenize", counting)
    with pytest.raises(RequestError, match="more than 32768 tokens"):
        encoder.encode_prompt("🦙" * 2**20)
    assert sum(sizes) <= 2**15


def test_a_long_text_of_few_tokens_is_tokenised_whole():
    tokenizer, word = byte_tokenizer(), "<a long added token>"
    tokenizer.add_tokens([word])
    assert Encoder(tokenizer, 2048).encode_prompt(word * 2000) == [VOCAB] * 2000


def test_truncation_and_padding_saved_with_a_tokenizer_are_ignored():
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.enable_truncation(2)
    tokenizer.backend_tokenizer.enable_padding(length=9)
    assert Encoder(tokenizer, 256).encode_prompt("Hello") == byte_tokenizer().encode("Hello")


def test_text_that_opens_with_bos_gets_no_end_token_either():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<s> $A <eos>", special_tokens=[("<s>", VOCAB), ("<eos>", EOS)]
    )
    encoder, [a] = Encoder(tokenizer, 256), byte_tokenizer().encode("a")
    assert encoder.encode_prompt("a") == tokenizer.encode("a") == [VOCAB, a, EOS]
    assert encoder.encode_prompt("<s>a") == [VOCAB, a]


def test_defaults_are_logged_once_however_many_processors_there_are(caplog):
    loaded = load(top_k=5)
    with caplog.at_level(logging.INFO, "sv_backend"):
        processors = [InputProcessor(loaded), InputProcessor(loaded)]
    assert processors[1].make_request("Hi", SamplingParams()).params.top_k == 5
    [line] = caplog.messages
    assert line.endswith(": top_k=5")


@pytest.mark.parametrize(
    ("given", "chat", "lengths"),
    [
        ({}, False, (0, 50)),
        ({"min_tokens": 20}, False, (20, 50)),
        ({"min_tokens": 60}, True, (60, None)),
        ({"max_tokens": 5}, True, (0, 5)),
        ({"max_tokens": None}, False, (0, None)),
    ],
)
def test_the_checkpoints_lengths_give_way_to_the_callers(given, chat, lengths):
    processor = InputProcessor(load(max_tokens=50))
    params = processor.make_request("Hi", SamplingParams(**given), chat=chat).params
    assert (params.min_tokens, params.max_tokens) == lengths
