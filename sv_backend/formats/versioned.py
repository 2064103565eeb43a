"""Reads the versioned JSON files that our commands write."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from sv_backend.errors import SetupError, first_line

Record = TypeVar("Record", bound=BaseModel)


def read_versioned(
    record: type[Record], path: Path, newest: int, redo: str, if_missing: str
) -> Record:
    """`redo` is the remedy to suggest for a bad file, and `if_missing` for a missing one."""
    try:
        values = json.loads(path.read_bytes())
        if values["format"] <= newest:
            return record.model_validate(values)
    except OSError as error:
        raise SetupError(f"Cannot read {path} ({error.strerror}); {if_missing}.") from None
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"])) or "contents"
        raise SetupError(f"{path} has no valid {field}; {redo}.") from None
    except (ValueError, KeyError, TypeError) as error:
        raise SetupError(f"{path} is damaged ({first_line(error)}); {redo}.") from None
    raise SetupError(
        f"{path} has format {values['format']}, but this release reads up to {newest}; "
        f"upgrade sv-backend, or {redo}."
    )
