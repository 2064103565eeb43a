"""What ranks send each other: MessagePack, with a closed set of records. It carries no code.

None, booleans, numbers, strings, bytes, lists and dicts are MessagePack's own. Any other value is
a record: a list of its class's tag and its fields. Only a class given to `register` has a tag, and
decoding calls nothing but the builder that was registered with it.
"""

from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import msgpack
import numpy as np
import torch
from pydantic import BaseModel

from sv_backend import errors

_TAG_CODE = 0
_TEXT_ERRORS = "surrogatepass"  # a file's name may hold undecodable bytes
_ARRAY_TYPES = {dtype.str: dtype for dtype in map(np.dtype, "?bBhHiIlLefd")}
_TENSOR_TYPES = {str(one): one for one in vars(torch).values() if isinstance(one, torch.dtype)}


class WireError(ValueError):
    """The bytes are not a message."""


class _Record(NamedTuple):
    tag: msgpack.ExtType
    split: Callable[[Any], Sequence[Any]]  # a value into its fields
    build: Callable[..., Any]  # and back


_by_class: dict[type, _Record] = {}
_by_name: dict[bytes, _Record] = {}


def register(
    cls: type,
    split: Callable[[Any], Sequence[Any]] | None = None,
    build: Callable[..., Any] | None = None,
) -> None:
    """Let instances of exactly this class be sent.

    A dataclass, a named tuple or a pydantic model needs no more. For another class, `split` gives
    the arguments from which `build`, by default the class itself, makes an equal value.
    """
    if split is None:
        split, build = _by_fields(cls)
    name = cls.__qualname__.encode()
    assert name not in _by_name, f"two records are named {cls.__qualname__}"
    record = _Record(msgpack.ExtType(_TAG_CODE, name), split, build or cls)
    _by_class[cls] = _by_name[name] = record


def _by_fields(cls: type) -> tuple[Callable[[Any], Sequence[Any]], Callable[..., Any]]:
    if issubclass(cls, BaseModel):
        return lambda model: [model.model_dump(exclude_unset=True)], lambda values: cls(**values)
    if is_dataclass(cls):
        names = [field.name for field in fields(cls) if field.init]
        return lambda value: [getattr(value, name) for name in names], cls
    assert issubclass(cls, tuple), f"{cls.__name__} needs a function that splits it"
    return tuple, cls


def encode(message: Any) -> bytes:
    data: bytes = msgpack.packb(
        message, default=_flatten, strict_types=True, unicode_errors=_TEXT_ERRORS
    )
    return data


def decode(data: bytes | memoryview) -> Any:
    try:
        return msgpack.unpackb(
            data,
            ext_hook=_look_up,
            list_hook=_rebuild,
            strict_map_key=False,
            unicode_errors=_TEXT_ERRORS,
        )
    except Exception as error:  # a builder may raise anything
        raise WireError(f"a message could not be read ({type(error).__name__})") from error


def _flatten(value: Any) -> Any:
    if record := _by_class.get(type(value)):
        return [record.tag, *record.split(value)]
    if isinstance(value, np.number | np.bool_):
        return value.item()
    raise TypeError(f"Ranks cannot exchange a {type(value).__name__}; see `wire.register`.")


def _look_up(code: int, name: bytes) -> _Record:
    return _by_name[name]


def _rebuild(items: list[Any]) -> Any:
    if items and type(record := items[0]) is _Record:
        return record.build(*items[1:])
    return items


def _split_array(array: np.ndarray) -> Sequence[Any]:
    if (dtype := array.dtype.str) not in _ARRAY_TYPES:
        raise TypeError(f"Ranks exchange only arrays of numbers, not of {array.dtype}.")
    return dtype, array.tobytes(), *array.shape


def _build_array(dtype: str, data: bytes, *shape: int) -> np.ndarray:
    return np.frombuffer(bytearray(data), _ARRAY_TYPES[dtype]).reshape(shape)  # writable


register(tuple, tuple, lambda *items: items)
register(frozenset, tuple, lambda *items: frozenset(items))
register(int, lambda number: [hex(number)], lambda digits: int(digits, 16))  # beyond 64 bits
register(np.ndarray, _split_array, _build_array)
register(torch.device, lambda device: [str(device)])
register(torch.dtype, lambda dtype: [str(dtype)], _TENSOR_TYPES.__getitem__)
for _kind in vars(errors).values():
    if isinstance(_kind, type) and issubclass(_kind, errors.SVError):
        register(_kind, lambda error: [str(error)])
