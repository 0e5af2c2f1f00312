"""Op cases for recurrent layers, CTC and optimizers."""

from __future__ import annotations

from collections.abc import Callable

FAMILIES: list[Callable[[], None]] = []
