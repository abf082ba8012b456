"""The exceptions that the package raises on its own account."""

from __future__ import annotations

from pathlib import Path


class CompileError(RuntimeError):
    """A kernel could not be built, stored or loaded.

    `log` is the path of the compiler's whole output, or None where no compiler ran.
    """

    def __init__(self, message: str, log: Path | None = None) -> None:
        super().__init__(message)
        self.log = log


class UnsupportedInput(ValueError):
    """An argument was refused. Nothing has been launched or written."""


class WrongResult(RuntimeError):
    """A benchmark or a probe computed the wrong thing, so its time would mean nothing."""
