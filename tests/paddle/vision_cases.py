"""Op cases for convolution, pooling, norms and resizing."""

from __future__ import annotations

from collections.abc import Callable

FAMILIES: list[Callable[[], None]] = []
