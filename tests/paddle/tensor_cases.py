"""Op cases for sorting, scattering, products and elementary functions."""

from __future__ import annotations

from collections.abc import Callable

FAMILIES: list[Callable[[], None]] = []
