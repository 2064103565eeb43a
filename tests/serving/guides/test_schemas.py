"""Whatever the guide of a Pydantic model allows, Pydantic accepts; and it allows usual values."""

import datetime
import enum
import ipaddress
import json
import re
import uuid
from pathlib import Path
from typing import Annotated, Literal, Union

import numpy as np
import pydantic
import pytest
from pydantic import BaseModel, Discriminator, Field, Tag

from sv_backend import RequestError, SamplingParams
from sv_backend.serving.guides.grammars import Grammars
from tests.toys import EOS, VOCAB, byte_tokenizer

TOKENIZER = byte_tokenizer()
GRAMMARS = Grammars(TOKENIZER, VOCAB, frozenset([EOS]))


class Side(enum.StrEnum):
    left = "left"
    right = "right"
    other = "a.b"


class Level(enum.IntEnum):
    low = 1
    high = 2


class Leaf(BaseModel, extra="forbid"):
    op: Literal["leaf"] = "leaf"


class Not(BaseModel, extra="forbid"):
    op: Literal["not", "!"] = "not"
    x: Annotated[Union["Not", Leaf], Field(discriminator="op")]


def by_type(value):
    return "text" if isinstance(value, str) else "leaf"


UUID4 = "0f8fad5b-d9cb-469f-a165-70867728950e"
KINDS = {  # each with a value that must be allowed
    "enum keys": (dict[Side, bool], {"left": True, "a.b": False}),
    "int enum keys": (dict[Level, dict[Level, Leaf]], {"2": {"1": {}}}),
    "literal key": (dict[Literal["a"], bool], {"a": True}),
    "all keys": (Annotated[dict[Side, bool], Field(min_length=3)], dict.fromkeys(Side, True)),
    "some keys": (Annotated[dict[Side, bool], Field(max_length=2)], {"a.b": True, "left": True}),
    "uuid keys": (dict[uuid.UUID, bool], {UUID4: True}),
    "path keys": (dict[Path, bool], {"/tmp": True}),
    "short keys": (dict[Annotated[str, Field(min_length=2, max_length=3)], bool], {"ab": True}),
    "pattern keys": (dict[Annotated[str, Field(pattern="^a+$")], bool], {"aa": True}),
    "enum set": (Annotated[set[Side], Field(min_length=2)], ["left", "right"]),
    "bool set": (frozenset[bool], [True, False]),
    "uuid1": (pydantic.UUID1, UUID4.replace("469f", "169f")),
    "uuid4": (pydantic.UUID4, UUID4),
    "path": (Path, "a/b é.txt"),
    "bytes": (bytes, "é"),
    "short bytes": (pydantic.conbytes(max_length=3), "abc"),
    "base64": (pydantic.Base64Bytes, "aGk+/w=="),
    "base64url": (pydantic.Base64UrlBytes, "aGk-_wo="),
    "secret": (pydantic.SecretStr, "hunter2"),
    "datetime": (datetime.datetime, "2024-02-29T23:59:59.5+01:00"),
    "date": (datetime.date, "2000-02-29"),
    "time": (datetime.time, "09:30:00Z"),
    "timedelta": (datetime.timedelta, "P3DT12H30M5S"),
    "url": (pydantic.AnyUrl, "https://me@my-host.example.org:8080/a%20b?c=d,e#f"),
    "ipv6": (ipaddress.IPv6Address, "2001:db8::ff00:42"),
    "address": (pydantic.IPvAnyAddress, "10.0.0.255"),
    "interface": (pydantic.IPvAnyInterface, "::1/128"),
    "ipv4 network": (ipaddress.IPv4Network, "172.16.0.0/12"),
    "ipv6 network": (ipaddress.IPv6Network, "2001:db8::/32"),
    "regex": (re.Pattern, r"^(\d{3}|[a-z_]+)-x?$"),
    "recursive union": (Not, {"op": "not", "x": {"op": "!", "x": {"op": "leaf"}}}),
    "union by type": (
        Annotated[
            Annotated[Leaf, Tag("leaf")] | Annotated[str, Tag("text")], Discriminator(by_type)
        ],
        "text",
    ),
    "bounded union": (Annotated[int | float, Field(gt=3, le=9)], 3.5),
}


def allows(guide, text):
    guide, tokens = guide.fork(), [*TOKENIZER.encode(text), EOS]
    return all(guide.mask(tokens[:i], ())[t >> 3] >> (t & 7) & 1 for i, t in enumerate(tokens))


def samples(guide, count):
    """Random walks, which favour punctuation so that they end and reach every part of a format."""
    rng = np.random.default_rng(0)
    favoured = TOKENIZER.encode('"}],@.:/-()[=T0269')
    for _ in range(count):
        walk, output, weights = guide.fork(), [], np.ones(VOCAB)
        weights[favoured] = rng.choice([1, 10, 40], len(favoured))
        while len(output) < 100 and EOS not in output[-1:]:
            bits = np.unpackbits(np.frombuffer(walk.mask(output, ()), np.uint8), bitorder="little")
            totals = np.cumsum(bits[:VOCAB] * weights)
            output.append(int(np.searchsorted(totals, rng.random() * totals[-1], "right")))
        if output[-1] == EOS:
            yield TOKENIZER.backend_tokenizer.decode(output[:-1])


def guide_of(schema):
    return GRAMMARS.guide(SamplingParams(guided_json=schema))


@pytest.mark.filterwarnings("ignore::FutureWarning")  # of odd but valid regular expressions
@pytest.mark.parametrize(("kind", "usual"), KINDS.values(), ids=KINDS)
def test_pydantic_accepts_what_the_guide_allows(kind, usual):
    model = pydantic.create_model("Reply", x=(kind, ...), __config__={"extra": "forbid"})
    guide = guide_of(model.model_json_schema())
    assert allows(guide, json.dumps({"x": usual}, ensure_ascii=False))
    assert len([model.model_validate_json(text) for text in samples(guide, 20)]) >= 5


@pytest.mark.parametrize(
    ("format", "good", "bad"),
    [
        ("date-time", "2016-12-31T23:59:59Z", "2016-12-31T23:59:60Z"),
        ("time", "23:59:59Z", "23:59:60Z"),
        ("date", "0004-02-29", "0000-01-01"),
        ("date", "2400-02-29", "1900-02-29"),
        ("date", "2023-01-31", "2023-02-29"),
        ("fraction", "-3/4", "1/0"),
        ("uri", "urn:isbn:0451450523", "http://a.org:65536"),
        ("uri", "file:///tmp/a", "http://"),
        ("multi-host-uri", "postgres://me:pw@a:1,b:2/db", "postgres://a:1,"),
        ("email", "a.b+c@mail.example.org", "a@localhost"),
        ("email", "a" * 240 + "@example.org", "a" * 250 + "@example.org"),
        ("name-email", "Ann Lee <a@example.org>", "Ann Lee a@example.org"),
    ],
)
def test_the_edges_of_a_format(format, good, bad):
    guide = guide_of({"type": "string", "format": format})
    assert allows(guide, f'"{good}"') and not allows(guide, f'"{bad}"')


DECIMAL = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}  # Pydantic 2.12's


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"format": "date", "pattern": "^20"}, ["2020-01-01"], ["1999-01-01", "20"]),
        ({"anyOf": [{"type": "number"}, DECIMAL]}, [1.5], ["+"]),
        (
            {
                "type": "array",
                "items": {"enum": [1, 1.0, 2, "ab"], "maxLength": 1},
                "uniqueItems": True,
            },
            [[], [1, 2]],
            [[1, 1], ["ab"]],
        ),
        # Names of properties, and values, are not keywords.
        (
            {"properties": {"format": {"const": {"format": "path"}}}},
            [{"format": {"format": "path"}}],
            [{"format": {}}],
        ),
        ({"$ref": "#/x/a~1b", "x": {"a/b": {"format": "uuid4"}}}, [UUID4], ["x"]),
    ],
)
def test_a_rewrite_keeps_the_other_constraints(schema, good, bad):
    guide = guide_of(schema)
    assert [allows(guide, json.dumps(value)) for value in good + bad] == [True] * len(good) + [
        False
    ] * len(bad)


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        (pydantic.TypeAdapter(set[str]).json_schema(), "uniqueItems.*use a list"),
        (pydantic.TypeAdapter(pydantic.Json[list[int]]).json_schema(), "contentSchema"),
        ({"type": "string", "format": "isbn"}, "isbn"),
        ({"propertyNames": {"pattern": "^a", "maxLength": 3}}, "propertyNames"),
        ({"propertyNames": {"enum": ["a", "bb"], "maxLength": 1}}, "propertyNames"),
        ({"propertyNames": {"$ref": "#/$defs/no"}, "$defs": {"no": False}}, "propertyNames"),
        (
            {
                "oneOf": [{"$ref": "#/$defs/a"}, {"type": "number"}],
                "$defs": {"a": {"type": "integer"}},
            },
            "oneOf",
        ),
        ({"oneOf": [{"$ref": "#/$defs/a"}] * 2, "$defs": {"a": Leaf.model_json_schema()}}, "oneOf"),
        (
            {"type": "array", "items": {"enum": [1]}, "uniqueItems": True, "minItems": "x"},
            "malformed",
        ),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(schema, named):
    with pytest.raises(RequestError, match=named):
        guide_of(schema)
