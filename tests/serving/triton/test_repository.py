"""Model repositories, as people edit and save them."""

import pytest

from sv_backend.config import Settings
from sv_backend.errors import SetupError
from sv_backend.serving.triton.repository import check_repository, read_settings, write_repository
from sv_backend.serving.triton.settings import ModelSettings


def settings(values):
    return read_settings({key: {"string_value": value} for key, value in values.items()})


def test_parameters_may_have_capitals_dashes_and_spaces():
    given = {"target": " t ", "DRAFT_LENGTH": "3", "max-batch-size": "2", "draft": ""}
    expected = ModelSettings(target="t", draft_length=3, max_batch_size=2)
    assert settings(given | {"EXECUTION_ENV_PATH": "env.tar.gz"}) == expected


@pytest.mark.parametrize(
    ("key", "words"), [("TARGET", "keep one"), ("drafts", "use one of: draft")]
)
def test_a_repeated_or_unknown_parameter_is_refused(key, words):
    with pytest.raises(SetupError, match=words):
        settings({"target": "t", key: "u"})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_is_named(tmp_path, encoding):
    write_repository(tmp_path, Settings(target="t"))
    check_repository(tmp_path)
    config = tmp_path / "sv" / "config.pbtxt"
    config.write_text(config.read_text(), encoding=encoding)
    with pytest.raises(SetupError, match="byte-order mark"):
        check_repository(tmp_path)
