"""Start-up progress on standard error, for the programs that own their process."""

import logging
import os
import sys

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
