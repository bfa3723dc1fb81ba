"""Recognises each file by its content, and pools the files into the results of one run."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from ep.contract.errors import InputError
from ep.contract.stored import read_bytes
from ep.perf.importers.csv_table import find_header, read_csv_table
from ep.perf.importers.deepep import read_deepep
from ep.perf.importers.json_reports import read_json_report
from ep.perf.importers.launches import Part, measure
from ep.perf.importers.log_lines import log_lines
from ep.perf.importers.nccl_tests import read_nccl_tests
from ep.perf.results import Results, parse_date

MAX_FILE_BYTES = 256 * 2**20
_JSON_OBJECT = re.compile(r'\s*\{\s*["}]')
_CRASH = re.compile(r"\b[A-Za-z]{0,40}Error: |\bAssertionError\b|Assertion failed|Test (?:NCCL|CUDA) failure")


@dataclass
class Imported:
    results: Results
    notes: list[str]  # what was joined, assumed or found amiss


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
) -> Imported:
    """The arguments are the options of `ep import`."""
    distinct = list({path.resolve(): path for path in paths}.values())
    notes = ["a file named more than once was counted once"] if len(distinct) < len(paths) else []
    if not distinct or len(distinct) % files_per_launch:
        raise InputError(f"{len(distinct)} files do not make whole launches of {files_per_launch} files each")
    parts = []
    for start in range(0, len(distinct), files_per_launch):
        parts += _read(distinct[start : start + files_per_launch], where or {})
    measurements, joins = measure(parts, ranks=ranks, allow_missing_ranks=allow_missing_ranks)
    notes += joins + [
        note for part in parts for note in part.notes if files_per_launch == 1 or "per-launch" not in note
    ]
    counts = Counter(len(measurement.launches_us) for measurement in measurements)
    if len(counts) > 1:
        notes.append(f"cases have from {min(counts)} to {max(counts)} launches")

    failures = list({failure.key: failure for part in parts for failure in part.failures}.values())
    for measurement in measurements:
        measurement.backend = backend or measurement.backend
    for failure in failures:
        failure.backend = backend or failure.backend
    versions = dict(software or {})
    for name in sorted({name for part in parts for name in part.software} - versions.keys()):
        versions[name] = _agreed(parts, f"{name} versions", [part.software.get(name) for part in parts]) or ""
    results = Results(
        runner=runner,
        date=(_typed_date(date) if date else _newest(parts, distinct)).isoformat().replace("+00:00", "Z"),
        commit=commit or _agreed(parts, "commits", [part.commit for part in parts]),
        software=versions,
        measurements=measurements,
        failures=failures,
        imported=True,
    )
    return Imported(results, list(dict.fromkeys(notes)))


def _read(paths: Sequence[Path], where: Mapping[str, str]) -> list[Part]:
    # A crashed job's log may hold any bytes, and they must not cost the lines around them.
    texts = [read_bytes(path, MAX_FILE_BYTES).decode("utf-8-sig", errors="replace") for path in paths]
    if len(paths) > 1:
        for path, text in zip(paths, texts, strict=True):
            _read_log(text, str(path))  # alone first, so that a node without results is named
        return [_read_log("\n".join(texts), " + ".join(map(str, paths)))]
    text, source = texts[0], str(paths[0])
    if header := find_header(text):
        return read_csv_table(text, header, source, where)
    if where:
        raise InputError(f"--where chooses rows of a CSV, and {source} has no header case,launch,time_us")
    if not _JSON_OBJECT.match(text) or "GB/s" in text[text.rfind("}") :]:
        return [_read_log(text, source)]
    part = read_json_report(text, source)
    if not part.timings:
        raise InputError(f"{source} has no results: its list of benchmarks or ranks is empty")
    return [part]


def _read_log(text: str, source: str) -> Part:
    part = Part(source=source)
    read_deepep(text, part)
    read_nccl_tests(text, part)
    suspects = (line for line in log_lines(text) if "Error" in line.text or " fail" in line.text)
    crash = next((line for line in suspects if _CRASH.search(line.text)), None)
    cause = f"line {crash.number} reports an error: {crash.text.strip()[:200]!r}" if crash else None
    if not part.timings and not part.failures:
        if not text.strip():
            cause = "it is empty"
        elif "\0" in text[:200]:
            cause = "it is not UTF-8 text. Unpack it, or save it as UTF-8"
        expected = "it has no result line of DeepEP's tests or nccl-tests, and no CSV header case,launch,time_us"
        raise InputError(f"{source} has no results: {cause or expected}")
    if cause:
        part.notes.append(f"{source}: {cause}")
    return part


def _agreed(parts: Sequence[Part], what: str, values: Sequence[str | None]) -> str | None:
    sources = {value: part.source for part, value in zip(parts, values, strict=True) if value}
    if len(sources) > 1:
        listed = ", ".join(f"{value} in {source}" for value, source in sources.items())
        raise InputError(f"the files are from different {what}, so they are not launches of one run: {listed}")
    return next(iter(sources), None)


def _typed_date(text: str) -> datetime:
    if found := re.fullmatch(r"@?(\d{9,10}(?:\.\d+)?)", text.strip()):
        return datetime.fromtimestamp(float(found[1]), UTC)
    return parse_date(text.strip())


def _newest(parts: Sequence[Part], paths: Sequence[Path]) -> datetime:
    """Not the clock: importing the same files again must give the same run, or the history would hold it twice."""
    stated = [parse_date(part.date) for part in parts if part.date]
    return max(stated or [datetime.fromtimestamp(path.stat().st_mtime, UTC) for path in paths])
