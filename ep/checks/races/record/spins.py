"""Tell when a block or the host is spinning: it reads the same things again, and finds them unchanged."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from ep.checks.races.events import Runs, Site

_REPEATS = 2
_REPEATS_AMONG_WRITES = 64  # a wait may count its tries in memory, but so may a loop that just reloads a pointer
_LEAD_OF_A_LOOP = 64  # the repeats by which its reads outrun one that is not part of it
_TRIES_WHEN_STUCK = 100


@dataclass(slots=True)
class Read:
    site: Site
    runs: Runs
    value: bytes
    peek: Callable[[], bytes]  # the value now
    repeats: int = 0


class SpinWatch:
    def __init__(self) -> None:
        self._reads: dict[Hashable, Read] = {}
        self._repeated: list[Read] = []  # since the last read that brought news
        self._has_written = False
        self._free_tries = 0

    def note_read(self, key: Hashable, read: Read) -> bool:
        """Whether it brings news."""
        earlier = self._reads.get(key)
        if earlier is None or earlier.value != read.value:
            self._reads[key] = read
            self._forget_repeats()
            self._free_tries = 0
            return True
        if self._repeated and earlier.repeats > self._repeated[0].repeats + _LEAD_OF_A_LOOP:
            # The first to repeat came before the loop, as when a slot of a ring is read again.
            self._forget_repeats()
        if not earlier.repeats:
            self._repeated.append(earlier)
        earlier.repeats += 1
        return False

    def _forget_repeats(self) -> None:
        for repeated in self._repeated:
            repeated.repeats = 0
        self._repeated.clear()
        self._has_written = False

    def note_write(self) -> None:
        self._has_written = True

    def is_spinning(self) -> bool:
        """Ask after a read that brought no news."""
        if self._repeated[0].repeats < (_REPEATS_AMONG_WRITES if self._has_written else _REPEATS):
            return False
        self._free_tries -= 1
        return self._free_tries < 0

    def allow_tries(self) -> None:
        self._free_tries = _TRIES_WHEN_STUCK

    def has_changed(self) -> bool:
        return bool(self.changed())

    def changed(self) -> list[Read]:
        return [read for read in self._repeated if read.peek() != read.value]

    @property
    def polls(self) -> list[Read]:
        """The reads of the loop, the likeliest flag first."""
        return sorted(self._repeated, key=lambda read: not read.site.feeds_loop_test)
