"""The errors that ep raises, and the exit status that each one means."""

from enum import IntEnum


class Status(IntEnum):
    """Exit status of every command. FAILED outranks UNJUDGED."""

    PASSED = 0
    FAILED = 1
    USAGE = 2
    UNJUDGED = 3


class Error(Exception):
    """The base of every error."""

    status = Status.FAILED


class InputError(Error, ValueError):
    """An argument, a tensor or a file is not acceptable."""

    status = Status.USAGE


class UnsupportedError(InputError):
    """The request is valid, but outside this backend's declared limits."""


class UnavailableError(Error):
    """A library or a device that the request needs is missing here."""

    status = Status.UNJUDGED


class StateError(Error):
    """A closed or broken buffer, or a stale handle, was used."""


class PeerError(Error):
    """Another rank did not answer in time, crashed or refused the call."""
