"""What a search for the first bad commit has shown, in words."""

from ep.perf.bisect.answer import MOST_NAMED, Answer
from ep.report.text import indented, one_line, quoted_lines

_MOST_OF_THE_CHANGE = 0.75
_MOST_REASON_LINES = 6


def answer_lines(answer: Answer, word: str) -> list[str]:
    """`word` says what a bad commit is: "slow" or "wrong"."""
    lines = [_headline(answer, word)]
    details = []
    if answer.suspects and not answer.commit:
        details += [_named(answer, commit) for commit in answer.suspects[-MOST_NAMED:]]
        if len(answer.suspects) > MOST_NAMED:
            details.insert(0, f"... {len(answer.suspects) - MOST_NAMED} earlier commits")
    if answer.parent and answer.difference and answer.difference != answer.ends:
        details.append(f"Against {answer.parent[:12]}: {answer.difference.text}")
    if answer.ends:
        details.append(f"From {answer.good[:12]} to {answer.bad[:12]}: {answer.ends.text}")
    if answer.commit and _leaves_much_unexplained(answer):
        details.append("That is only a part of the slowdown. To find the rest, give this commit as --good.")
    details += [f"It came in with the merge {_named(answer, merge)}" for merge in answer.merges]
    details += [f"Also {word}, but undone later: {_named(answer, commit)}" for commit in answer.undone]
    for commit, reason in answer.skipped.items():
        details += [f"Could not test {_named(answer, commit)}", *indented(quoted_lines(reason, _MOST_REASON_LINES))]
    return [one_line(line) for line in (*lines, *indented(details))]


def _headline(answer: Answer, word: str) -> str:
    if answer.commit:
        return f"The first {word} commit is {answer.commit}: {answer.subjects[answer.commit]}"
    count = len(answer.suspects)
    return {
        "range": f"The first {word} commit is one of these {count}. All but the last could not be tested.",
        "spread": f"No one of these {count} commits is shown to be worse than its parent: the change is spread over"
        " several, or is lost in the noise.",
        "unfinished": "The time budget is spent. The same command goes on from here.",
        "ends agree": "The bad commit is not worse than the good one, so there is nothing to search for.",
        "ends unclear": "The two ends could not be told apart, so there was no search. Try more --launches.",
        "end untestable": "An end of the range cannot be tested. Give another, or --build if it must be built.",
    }[answer.outcome]


def _named(answer: Answer, commit: str) -> str:
    return f"{commit[:12]} {answer.subjects[commit]}"


def _leaves_much_unexplained(answer: Answer) -> bool:
    own = answer.difference.change_percent if answer.difference else None
    whole = answer.ends.change_percent if answer.ends else None
    return own is not None and whole is not None and own < _MOST_OF_THE_CHANGE * whole
