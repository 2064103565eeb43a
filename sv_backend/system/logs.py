"""Logging, for the programs that own their process."""

import logging
import os
import sys
import traceback

PREFIX = "sv: "


def show_progress() -> None:
    logger = logging.getLogger("sv_backend")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter(f"{PREFIX}%(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def describe(error: BaseException) -> str:
    """An error's type and stack, without its message, which might quote a prompt."""
    return f"{type(error).__name__}\n{''.join(traceback.format_tb(error.__traceback__))}".rstrip()
