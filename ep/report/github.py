"""A verdict for GitHub: Markdown for a job summary or a comment, and workflow annotations."""

import re

from ep.contract.errors import Status
from ep.perf.gate.compare import Outcome
from ep.perf.gate.verdict import CaseVerdict, Verdict
from ep.report.commands import DEFAULT_PATHS, Paths
from ep.report.summary import TEXT_COLUMNS, commands, describe_case, fold, opening, passing_cases, table, worst_case
from ep.report.text import excerpt, one_line

MAX_MARKDOWN_CHARACTERS = 60_000  # a comment holds 65,536, and a job summary 1 MiB
MAX_ANNOTATIONS = 10  # of each level, in one step
_MAX_LINE = 1000
_MAX_COMMAND = 8000
_MAX_ANNOTATION = 4000
_MAX_NOTES = 20
# Markup, mentions, issue links, emoji names and bare addresses. An underscore inside a word is not markup.
_ACTIVE = re.compile(r"[\\`*\[\]<>|~&$@#!]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")


def escape_markdown(text: str) -> str:
    return _ACTIVE.sub(_as_entity, one_line(text))


def _as_entity(found: re.Match[str]) -> str:
    entity = f"&#{ord(found[0])};"
    # GitHub finds mentions and issue numbers after it has resolved entities, so those need a word joiner too.
    return f"{entity}&#8288;" if found[0] in "@#" else entity


def render_markdown(verdict: Verdict, paths: Paths = DEFAULT_PATHS, limit: int = MAX_MARKDOWN_CHARACTERS) -> str:
    """At most `limit` characters: the worst cases come first, and what does not fit is counted."""
    first, *rest = (escape_markdown(line[:_MAX_LINE]) for line in opening(verdict))
    blocks = [f"### {first}", *rest[:_MAX_NOTES]]
    worst = worst_case(verdict)
    if worst and worst.outcome == Outcome.FAILED:
        blocks.append(fenced("\n".join(excerpt(worst.reason))))
    for label, command in commands(verdict, paths).items():
        if len(command) <= _MAX_COMMAND:
            blocks.append(f"{label}:\n\n{fenced(command)}")
        else:
            blocks.append(f"{label}: the command is in the job's log.")
    blocks += [f"> **Warning:** {escape_markdown(text[:_MAX_LINE])}" for text in verdict.warnings[:_MAX_NOTES]]
    if len(verdict.warnings) > _MAX_NOTES:
        blocks.append(f"{len(verdict.warnings) - _MAX_NOTES} more warnings are in the job's log.")

    room = limit - 200  # for the counts of what does not fit, and the fold around one
    parts = []
    for block in blocks:
        if len(block) + 2 <= room:
            parts.append(f"{block}\n\n")
            room -= len(parts[-1])
    shown, folded = fold(verdict.cases)
    parts.append(_table(shown, room))
    room -= len(parts[-1])
    if folded:
        start, end = f"\n<details><summary>{passing_cases(len(folded))}</summary>\n\n", "\n</details>\n"
        parts += [start, _table(folded, room - len(start) - len(end)), end]
    return "".join(parts)


def render_annotations(verdict: Verdict, paths: Paths = DEFAULT_PATHS) -> list[str]:
    """Workflow commands, one a line: errors for what keeps the run from passing, and the warnings."""
    unpassed = [] if verdict.sick else [case for case in verdict.cases if case.status != Status.PASSED]
    unpassed = [case for case in unpassed if not case.optional]
    errors = [(f"{case.outcome}: {case.backend} {case.case}", describe_case(case, paths)) for case in unpassed]
    if verdict.status != Status.PASSED and not errors:
        errors.append(("ep gate", "\n".join(opening(verdict))))
    warnings = [("ep gate", warning) for warning in verdict.warnings]
    return _annotations("error", errors) + _annotations("warning", warnings)


def _annotations(level: str, notes: list[tuple[str, str]]) -> list[str]:
    """A workflow command for each title and message."""
    if len(notes) > MAX_ANNOTATIONS:
        kept = MAX_ANNOTATIONS - 1
        notes = [*notes[:kept], ("ep gate", f"{len(notes) - kept} more are in the job's log.")]
    lines = []
    for title, message in notes:
        title = _command_text(one_line(title)[:200]).replace(":", "%3A").replace(",", "%2C")
        lines.append(f"::{level} title={title}::{_command_text(message[:_MAX_ANNOTATION])}")
    return lines


def _table(cases: list[CaseVerdict], room: int) -> str:
    """The rows that fit in `room` characters, then a count of the rest."""
    header, *rows = table(cases)
    rule = "|" + "".join(" --- |" if index < TEXT_COLUMNS else " ---: |" for index in range(len(header)))
    lines = []
    for shown, row in enumerate(rows):
        line = _row(row)
        if shown == 0:  # the header is written only if a row fits under it
            line = f"{_row(header)}{rule}\n{line}"
        room -= len(line)
        if room < 0:
            lines.append(f"\n{len(rows) - shown} more cases are in the JSON verdict.\n")
            break
        lines.append(line)
    return "".join(lines)


def _row(cells: list[str]) -> str:
    return f"| {' | '.join(map(escape_markdown, cells))} |\n"


def fenced(text: str) -> str:
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}\n{text}\n{fence}"


def _command_text(text: str) -> str:
    return "%0A".join(one_line(line).replace("%", "%25") for line in text.split("\n"))
