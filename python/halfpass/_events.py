"""Where the library's notes, warnings and progress go."""

from __future__ import annotations

import logging
import os
import sys
import time
import warnings

_LOG = logging.getLogger("halfpass")
_PACKAGE = os.path.dirname(__file__) + os.sep
# Work that is over sooner shows no progress.
_PATIENCE_SECONDS = 1.0


class Warning(UserWarning):
    """Something that halfpass takes to be a mistake, but that does not stop it."""


Warning.__module__ = "halfpass"


def warn(text: str) -> None:
    """Blames the first line outside the package."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(text, Warning, stacklevel=level)


class Events:
    """Logs notes, raises warnings, and shows progress in a terminal or a notebook while it is open."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._width = 0

    def __enter__(self) -> Events:
        return self

    def __exit__(self, *_: object) -> None:
        self.show("")

    def __call__(self, kind: str, text: str, done: int, total: int) -> None:
        if kind != "progress":
            self.show("")
            (warn if kind == "warning" else _LOG.info)(text)
        elif time.monotonic() - self._began > _PATIENCE_SECONDS:
            self.show(f"{text} ({done} of {total})" if done < total else text)

    def show(self, doing: str) -> None:
        if (doing or self._width) and sys.stderr and ("ipykernel" in sys.modules or sys.stderr.isatty()):
            line = doing and f"halfpass: {doing}"
            print(f"\r{line:<{self._width}}", end="" if line else "\r", file=sys.stderr, flush=True)
            self._width = len(line)
