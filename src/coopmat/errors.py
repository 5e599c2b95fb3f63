"""Every error that coopmat raises."""

from __future__ import annotations

import linecache
import os
import warnings
from typing import NamedTuple

_PACKAGE = os.path.dirname(__file__) + os.sep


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


def _is_plumbing(file: str) -> bool:
    return f"{os.sep}IPython{os.sep}" in file or os.path.dirname(file) == os.path.dirname(os.__file__)


class CoopmatError(Exception):
    """The base of every error that coopmat raises."""

    def _render_traceback_(self) -> list[str]:
        """What IPython and Jupyter show: the user's frames, and none of ours."""
        import traceback

        # A failure in a kernel's own Python has the frames that lead on from the launch.
        errors = (self, self.__cause__) if self.__cause__ and isinstance(self, LocatedError) else (self,)
        lines = [
            f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}\n    {frame.line}'
            for error in errors
            for frame in traceback.extract_tb(error.__traceback__)
            if not frame.filename.startswith(_PACKAGE) and not _is_plumbing(frame.filename)
        ]
        return ["Traceback (most recent call last):", *lines, f"{type(self).__name__}: {self}"]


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
