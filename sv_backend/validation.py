"""A base for immutable Pydantic models whose validation errors are one line long."""

import reprlib
from difflib import get_close_matches
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, ValidationError

from sv_backend.errors import SVError


class Validated(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    _error: ClassVar[type[SVError]]

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise self._error(self._explain(error)) from None

    @classmethod
    def _explain(cls, error: ValidationError) -> str:
        fault = error.errors()[0]
        message = fault["msg"].removeprefix("Value error, ").replace("Input should", "it must")
        if not fault["loc"]:
            return message
        name = str(fault["loc"][0])
        if fault["type"] == "extra_forbidden":
            names = get_close_matches(name, cls.model_fields) or cls.model_fields
            return f"There is no setting {reprlib.repr(name)}; use one of: {', '.join(names)}."
        return f"{name}={reprlib.repr(fault['input'])} is not valid: {message}."
