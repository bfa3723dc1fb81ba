"""Recognises each file by its content, and pools the files into the results of one run."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from ep.contract.errors import InputError
from ep.files import read_bytes
from ep.perf.importers.crashes import signs_of_failure
from ep.perf.importers.csv_table import find_header, is_row, read_csv_table
from ep.perf.importers.deepep import read_deepep
from ep.perf.importers.hybrid_ep import read_hybrid_ep
from ep.perf.importers.json_reports import read_json_report
from ep.perf.importers.launches import UNKNOWN_BACKEND, Part, measure
from ep.perf.importers.log_lines import Line, log_lines, with_plain_spaces
from ep.perf.importers.mapped import check_same_ranks, find_mapped_header, read_mapped_log, read_mapped_table
from ep.perf.importers.nccl_ep import read_nccl_ep
from ep.perf.importers.nccl_tests import read_nccl_tests
from ep.perf.results import Failure, Results, parse_date
from ep.settings import ImportMapping

MAX_FILE_BYTES = 256 * 2**20
_JSON_OBJECT = re.compile(r'\s*\{\s*["}]')
_LEAST_TIMES_TO_IDENTIFY = 3  # two different launches can print one or two equal times by chance


@dataclass
class Imported:
    results: Results
    notes: list[str]  # what was joined, assumed or found amiss


@dataclass(frozen=True, kw_only=True)
class _Reading:
    """The options that concern each file."""

    where: Mapping[str, str]
    harmless: Sequence[str]
    ranks: int | None
    mapping: ImportMapping | None


def import_files(
    paths: Sequence[Path],
    *,
    runner: str,
    backend: str | None = None,
    commit: str | None = None,
    date: str | None = None,
    software: Mapping[str, str] | None = None,
    where: Mapping[str, str] | None = None,
    ranks: int | None = None,
    files_per_launch: int = 1,
    allow_missing_ranks: bool = False,
    ignore_errors: Sequence[str] = (),
    mapping: ImportMapping | None = None,
) -> Imported:
    """The arguments are the options of `ep import`."""
    if not all(text.strip() for text in ignore_errors):
        raise InputError("--ignore-error needs some text of the harmless line")
    notes = []
    distinct = list({path.resolve(): path for path in paths}.values())
    if len(distinct) < len(paths):
        notes.append("a file named more than once was counted once")
    if not distinct or len(distinct) % files_per_launch:
        raise InputError(f"{len(distinct)} files do not make whole launches of {files_per_launch} files each")
    reading = _Reading(where=where or {}, harmless=ignore_errors, ranks=ranks, mapping=mapping)
    parts = []
    for start in range(0, len(distinct), files_per_launch):
        parts += _read(distinct[start : start + files_per_launch], reading)
    if mapping and not allow_missing_ranks:
        check_same_ranks(parts)
    whole_run_failures = _whole_run_failures(parts)
    # The launches that survived are no fair sample, and the failed one may lack its slowest ranks.
    failed_backends = {failure.backend for failure in whole_run_failures}
    for part in parts:
        part.timings = [timing for timing in part.timings if timing.backend not in failed_backends]
    measurements, launch_notes = measure(parts, ranks=ranks, allow_missing_ranks=allow_missing_ranks)
    notes += launch_notes
    for part in parts:
        if part.may_be_one_node and files_per_launch == 1:
            notes.append(
                "DeepEP V1 internode logs name no rank or node. "
                "If each node wrote its own file, pass --files-per-launch"
            )
        notes += part.notes
    counts = {len(measurement.launches_us) for measurement in measurements}
    if len(counts) > 1:
        notes.append(f"cases have from {min(counts)} to {max(counts)} launches")

    failures = list({failure.key: failure for part in parts for failure in part.failures}.values())
    failures += whole_run_failures
    if backend:
        for measurement in measurements:
            measurement.backend = backend
        for failure in failures:
            failure.backend = backend
    versions = dict(software or {})
    for name in sorted({name for part in parts for name in part.software} - versions.keys()):
        versions[name] = _common_value(parts, f"{name} versions", [part.software.get(name) for part in parts]) or ""
    moment = _parse_date_option(date) if date else _newest_date(parts, distinct)
    results = Results(
        runner=runner,
        date=moment.isoformat().replace("+00:00", "Z"),
        commit=commit or _common_value(parts, "commits", [part.commit for part in parts]),
        software=versions,
        measurements=measurements,
        failures=failures,
        imported=True,
    )
    distinct_notes = list(dict.fromkeys(notes))
    return Imported(results, distinct_notes)


def _read(paths: Sequence[Path], reading: _Reading) -> list[Part]:
    """The parts in one file, or in the logs of one launch."""
    # A crashed job's log may hold any bytes, and they must not cost the lines around them.
    texts = [read_bytes(path, MAX_FILE_BYTES).decode("utf-8-sig", errors="replace") for path in paths]
    if reading.mapping:
        parts = _read_mapped("\n".join(texts), " + ".join(map(str, paths)), reading, reading.mapping)
    elif len(paths) == 1:
        parts = _read_file(texts[0], str(paths[0]), reading)
    else:
        # Each log is read alone first, so that a message can name the node that failed or has no results.
        parts = [_read_log(text, str(path), reading) for path, text in zip(paths, texts, strict=True)]
        if not any(part.crash for part in parts):
            parts = [_read_log("\n".join(texts), " + ".join(map(str, paths)), reading)]
    fingerprint = _fingerprint(parts, texts)
    for part in parts:
        part.fingerprint = fingerprint
    return parts


def _read_file(text: str, source: str, reading: _Reading) -> list[Part]:
    if header := find_header(text):
        other_lines = (line for line in log_lines(text) if not is_row(line.text, header))
        if signs := signs_of_failure(other_lines, reading.harmless):
            return [Part(source=source, crash=_crash_message(signs, source))]
        return read_csv_table(text, header, source=source, where=reading.where)
    if reading.where:
        raise InputError(f"--where chooses rows of a CSV, and {source} has no header case,launch,time_us")
    # A job may print its settings as JSON, and its results after them.
    results_follow = "GB/s" in text[text.rfind("}") :]
    if results_follow or not _JSON_OBJECT.match(text):
        return [_read_log(text, source, reading)]
    part = read_json_report(text, source)
    if not (part.timings or part.failures or part.crash):
        raise InputError(f"{source} has no results: its list of benchmarks or ranks is empty")
    return [part]


def _read_mapped(text: str, source: str, reading: _Reading, mapping: ImportMapping) -> list[Part]:
    header = None if mapping.patterns else find_mapped_header(text, mapping, source)
    other_lines = (line for line in log_lines(text) if not (header and is_row(line.text, header)))
    if signs := signs_of_failure(other_lines, reading.harmless):
        return [Part(source=source, crash=_crash_message(signs, source))]
    if header:
        return read_mapped_table(text, header, mapping, source=source, where=reading.where)
    return read_mapped_log(text, mapping, source=source, where=reading.where)


def _read_log(text: str, source: str, reading: _Reading) -> Part:
    text = with_plain_spaces(text)
    part = Part(source=source)
    # nccl-tests' count of wrong values is left to its own reader, which knows which rows they are in.
    signs = signs_of_failure(log_lines(text), [*reading.harmless, "# Out of bounds values"])
    try:
        read_deepep(text, part)
        read_hybrid_ep(text, part)
        read_nccl_ep(text, part)
        read_nccl_tests(text, part, reading.ranks)
    except InputError:
        if not signs and not part.failures:  # otherwise the failure is what cut the line off
            raise
        part.crash = f"{source} is cut off after a wrong result"
    if signs:
        part.crash = _crash_message(signs, source)
    if not (part.timings or part.failures or part.crash):
        cause = (
            "it has no result line of DeepEP, hybrid-ep, NCCL EP or nccl-tests, and no CSV header case,launch,time_us. "
            "Describe another format under [tool.ep.mappings.NAME], and pass --mapping NAME"
        )
        if not text.strip():
            cause = "it is empty"
        elif "\0" in text[:200]:
            cause = "it is not UTF-8 text. Unpack it, or save it as UTF-8"
        raise InputError(f"{source} has no results: {cause}")
    return part


def _crash_message(signs: Sequence[Line], source: str) -> str:
    lines = [f"line {line.number}: {line.text.strip()[:300]}" for line in signs]
    advice = "If these lines are harmless, import it again with --ignore-error TEXT."
    return "\n".join([f"{source} is from a run that failed or was killed:", *lines, advice])


def _fingerprint(parts: Sequence[Part], texts: Sequence[str]) -> str:
    """The same for a copy, even one that gained line endings, prefixes or comments on its way."""
    times = sorted((timing.case, timing.rank or 0, timing.time_us) for part in parts for timing in part.timings)
    if len({time_us for _, _, time_us in times}) >= _LEAST_TIMES_TO_IDENTIFY:
        content = repr((sorted({timing.backend for part in parts for timing in part.timings}), times))
    else:
        content = "".join(word for text in texts for line in log_lines(text) for word in line.text.split())
    return hashlib.sha256(content.encode()).hexdigest()


def _whole_run_failures(parts: Sequence[Part]) -> list[Failure]:
    """One for each backend that had a job fail. A job that failed before its first time counts against them all."""

    def backends(part: Part) -> set[str]:
        return {timing.backend for timing in part.timings} | {failure.backend for failure in part.failures}

    all_backends = {name for part in parts for name in backends(part)} or {UNKNOWN_BACKEND}
    messages: dict[str, list[str]] = defaultdict(list)
    for part in parts:
        if part.crash:
            for name in sorted(backends(part) or all_backends):
                messages[name].append(part.crash)
    return [Failure(backend=name, case="*", message="\n".join(texts[:10])) for name, texts in messages.items()]


def _common_value(parts: Sequence[Part], what: str, values: Sequence[str | None]) -> str | None:
    """The one value that the parts state, if any does. `values` has an entry for each part."""
    sources = {value: part.source for part, value in zip(parts, values, strict=True) if value}
    if len(sources) > 1:
        listed = ", ".join(f"{value} in {source}" for value, source in sources.items())
        raise InputError(f"the files are from different {what}, so they are not launches of one run: {listed}")
    return next(iter(sources), None)


def _parse_date_option(text: str) -> datetime:
    if found := re.fullmatch(r"@?(\d{9,10}(?:\.\d+)?)", text.strip()):
        return datetime.fromtimestamp(float(found[1]), UTC)
    return parse_date(text.strip())


def _newest_date(parts: Sequence[Part], paths: Sequence[Path]) -> datetime:
    """The files' own date, so that importing them again gives the same run and the history holds it once."""
    stated = [parse_date(part.date) for part in parts if part.date]
    if stated:
        return max(stated)
    return datetime.fromtimestamp(max(path.stat().st_mtime for path in paths), UTC)
