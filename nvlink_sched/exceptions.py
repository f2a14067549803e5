"""Errors that a person is meant to read: one line, with the cause and the remedy."""

from __future__ import annotations


class Error(Exception):
    """The command could not run."""

    exit_code = 2


class DoesNotFit(Error):
    """The command ran, and the answer is no."""

    exit_code = 1


class InputError(Error):
    """A file is wrong, at a line where one is known."""

    def __init__(self, source: object, line: int | None, problem: str) -> None:
        self.source = str(source)
        self.line = line
        self.problem = problem
        where = self.source if line is None else f"{self.source}:{line}"
        super().__init__(f"{where}: {problem}")

    @classmethod
    def unreadable(cls, source: object, error: OSError) -> InputError:
        return cls(source, None, f"cannot read: {error.strerror}.")
