"""Every error that coopmat raises."""

from __future__ import annotations

import linecache
import warnings
from typing import NamedTuple


class Location(NamedTuple):
    """A line of Python source."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def _quote(self) -> str:
        """The line's text, indented to stand under a message; empty if the file cannot be read."""
        text = linecache.getline(self.file, self.line).strip()
        return f"\n    {text}" if text else ""


def warn_at(location: Location, message: str) -> None:
    """For what is found only after that line has run."""
    warnings.warn_explicit(message, UserWarning, location.file, location.line)


class CoopmatError(Exception):
    """The base of every error that coopmat raises."""


class UnavailableError(CoopmatError):
    """This device lacks something that another could have."""


class InvalidConfigError(CoopmatError, ValueError):
    """No device could run this."""


class DeviceError(CoopmatError):
    """A driver call failed."""


class FileError(CoopmatError):
    """A file is missing, damaged or cannot be written."""


class OperandValueError(CoopmatError, ValueError):
    """An operand has the wrong shape, layout or device."""


class OperandTypeError(CoopmatError, TypeError):
    """An operand has the wrong type."""


class OperandIndexError(CoopmatError, IndexError):
    """An index is outside an array."""


class LocatedError(CoopmatError):
    """An error that points at a line of a kernel."""

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.location = location

    def __str__(self) -> str:
        if self.location is None:
            return self.message
        return f"{self.location}: {self.message}{self.location._quote()}"


class CompileError(LocatedError):
    """A kernel cannot be compiled."""


class TargetLimitError(CompileError, UnavailableError):
    """A kernel asks for more than its target has."""


class SimulationError(LocatedError):
    """The simulator found a bug in a kernel."""
