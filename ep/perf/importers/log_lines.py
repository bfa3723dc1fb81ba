"""A job's output as lines, without the colour codes and labels that terminals and launchers add."""

import re
from collections.abc import Iterator
from typing import NamedTuple

# Bounded, so that a long run of digits cannot make a search quadratic or a number infinite.
NUMBER = r"\d{1,18}(?:\.\d{1,18})?(?:e[-+]?\d{1,2})?"
COUNT = r"\d{1,18}"

_COLOUR = re.compile(r"\x1b\[[0-?]{0,64}[ -/]?[@-~]")
# srun --label, mpirun --tag-output, and mpiexec -prepend-rank
_LABEL = re.compile(r" {0,8}(\d{1,6}): |\[[^\],]{1,80},(\d{1,6})\]<std(?:out|err)>:|\[(\d{1,6})\] ")
# Web pages and chat programs put these into a log that is pasted through them.
_ODD_SPACE = re.compile("[\xa0\u2000-\u200a\u202f\u3000]")
_INVISIBLE = re.compile("[\u200b\u2060\ufeff]")
_LINE = re.compile(r"([^\r\n]*)(?:\r\n?|\n|$)")


class Line(NamedTuple):
    number: int
    task: int | None  # which of the launcher's tasks printed it
    text: str


def with_plain_spaces(text: str) -> str:
    return _ODD_SPACE.sub(" ", _INVISIBLE.sub("", text))


def line_pattern(text: str) -> re.Pattern[str]:
    """In `text`, <n> is a number, <i> is a whole number, and a space stands for a run of white space."""
    return re.compile(text.replace("<n>", NUMBER).replace("<i>", COUNT).replace(" ", r"\s{1,64}"))


def log_lines(text: str) -> Iterator[Line]:
    for number, found in enumerate(_LINE.finditer(text), 1):
        line = _COLOUR.sub("", found[1])
        if label := _LABEL.match(line):
            task = next(group for group in label.groups() if group)  # one group for each launcher
            yield Line(number, int(task), line[label.end() :])
        elif line:
            yield Line(number, None, line)
