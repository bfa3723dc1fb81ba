"""Time one side of `ep suite --base-ref`, by that side's own ep and on that side's own files."""

import filecmp
import os
import re
import time
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ep.backends.registry import BUILT_IN
from ep.contract.errors import Error, InputError, UnavailableError
from ep.contract.printable import storable
from ep.git import is_ignored, removed_since
from ep.perf.measure.bench import PROFILE_TIMEOUT_S, WORKLOAD_TIMEOUT_S, Bench, RankSetup
from ep.perf.names import split_file_backend
from ep.perf.results import Failure, Key, Measurement, Results
from ep.perf.sides.client import SideClient
from ep.perf.sides.worktrees import Trees, rank_python
from ep.ranks.worker_pool import START_TIMEOUT_S
from ep.schema import decode
from ep.settings import project_table

DESCRIBE_TIMEOUT_S = START_TIMEOUT_S + WORKLOAD_TIMEOUT_S  # a library may build itself on import
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


@dataclass(frozen=True)
class _Counterpart:
    """The backend that a side times for one of ours."""

    name: str
    cases: set[str]
    profiles: bool  # that commit's ep answers `profile`


@dataclass(kw_only=True)
class SideBench(Bench):
    """What the base lacks is skipped. Whatever else goes wrong there is a failure of its cases, and never raised."""

    side: str  # "candidate" or "base"
    trees: Trees = field(default_factory=Trees.from_environment)
    new_cases: Collection[str] = ()
    """The change adds these, perhaps with the fix that they need, so the base may fail them."""
    deadline: float | None = None  # by time.monotonic(); no answer is awaited beyond it
    _client: SideClient | None = None
    _counterparts: dict[str, _Counterpart | None] = field(default_factory=dict)

    def close(self) -> None:
        client, self._client = self._client, None
        if client:
            client.close()

    def profile(self, key: Key, folder: Path) -> None:
        name, case = key
        counterpart = self._counterpart(name)
        if counterpart is None or case not in counterpart.cases:
            raise UnavailableError("this commit lacks the case")
        timeout_s = START_TIMEOUT_S + PROFILE_TIMEOUT_S
        request = self._launch_request(counterpart, self.setups[name], [case])
        if counterpart.profiles:
            self._ask("profile", timeout_s=timeout_s, folder=str(folder), **request)
            return
        with closing(SideClient(self._python, old_traces=folder)) as client:
            answer = self._ask("launch", timeout_s=timeout_s, client=client, **request)
        if answer["failures"]:
            raise UnavailableError(f"its ep is too old to profile itself: {answer['failures'][0]['message']}")

    @property
    def _python(self) -> str:
        return self.python or rank_python(self.side)

    def _counterpart(self, name: str) -> _Counterpart | None:
        if name not in self._counterparts:
            self._counterparts[name] = self._find_counterpart(name)
        return self._counterparts[name]

    @staticmethod
    def _launch_request(counterpart: _Counterpart, setup: RankSetup, cases: list[str]) -> dict[str, Any]:
        return {
            "backend": counterpart.name,
            "placement": setup.placement,
            "ranks": setup.ranks,
            "ranks_per_node": setup.ranks_per_node,
            "cases": cases,
        }

    def _time_cases(self, name: str, cases: list[str], results: Results) -> None:
        try:
            self._time_through_entry(name, cases, results)
        except Error as error:
            if self.side == "candidate":
                raise
            asked = [case for case in cases if (name, case) not in self.skipped]
            results.failures += [Failure(backend=name, case=case, message=storable(str(error))) for case in asked]
        if self.side == "base":
            self._skip_new_failures(results)

    def _skip_new_failures(self, results: Results) -> None:
        excused = [failure for failure in results.failures if failure.case in self.new_cases]
        if excused:
            self.progress(f"{len(excused)} new cases fail on this commit, so they are judged without it")
        self.skipped |= {failure.key: failure.message for failure in excused}
        results.failures = [failure for failure in results.failures if failure not in excused]

    def _time_through_entry(self, name: str, cases: list[str], results: Results) -> None:
        counterpart = self._counterpart(name)
        known = [case for case in cases if counterpart and case in counterpart.cases]
        if new := [case for case in cases if case not in known]:
            self.progress(f"{len(new)} cases of {name} are new: this commit lacks them")
            self.skipped |= {(name, case): "this commit lacks it" for case in new}
        if not counterpart or not known:
            return
        answer = self._ask(
            "launch",
            timeout_s=len(known) * (START_TIMEOUT_S + WORKLOAD_TIMEOUT_S),  # each may fail, and need fresh ranks
            **self._launch_request(counterpart, self.setups[name], known),
        )
        source = f"the {self.side}'s answer"
        measurements = [decode(Measurement, fields, source) for fields in answer["measurements"]]
        results.measurements += [replace(measurement, backend=name) for measurement in measurements]
        for failure in answer["failures"]:
            results.failures.append(Failure(backend=name, case=failure["case"], message=storable(failure["message"])))
        self.skipped |= {(name, case): reason for case, reason in answer["skipped"].items()}
        results.software = answer["software"]
        if answer["module"]:
            results.modules[name] = answer["module"]

    def _ask(self, do: str, *, timeout_s: float, client: SideClient | None = None, **arguments: Any) -> dict[str, Any]:
        if client is None:
            client = self._client = self._client or SideClient(self._python)
        if self.deadline is not None:
            timeout_s = min(timeout_s, self.deadline - time.monotonic())
        own = [workload.to_fields() for workload in self.workloads if workload.owner]
        return client.ask(do, timeout_s=timeout_s, workloads=own, **arguments)

    def _find_counterpart(self, name: str) -> _Counterpart | None:
        setup = self.setups[name]
        backend = setup.backend or name
        for number, theirs in enumerate(self._names_to_try(backend)):
            facts = self._ask("describe", timeout_s=DESCRIBE_TIMEOUT_S, backend=theirs)
            if not facts["found"]:
                continue
            if self.side == "base":
                if self._only_the_checkout_has(theirs, Path(facts["file"])):
                    continue
                self._require_own_files(facts["files"])
            if number:
                self.progress(f"timing {theirs}, which is this commit's name for {name}")
            cases = set(facts["cases"]) if setup.placement in facts["placements"] else set()
            return _Counterpart(theirs, cases, profiles=facts.get("profiles", False))
        if self.side == "candidate":
            raise InputError(f"the candidate's worktree has no backend {name}")
        return None

    def _names_to_try(self, backend: str) -> Iterator[str]:
        """Our own name for the backend; then, in case the change has renamed it, those that the base may have."""
        yield self._from_here(backend)
        if self.side == "candidate" or backend in BUILT_IN:
            return
        with suppress(InputError):  # settings that cannot be read name no backend
            folder, table = project_table(self.trees.in_base(Path.cwd()))
            setting = table.get("backend")
            if isinstance(setting, str) and setting not in BUILT_IN:
                is_file = split_file_backend(setting) is not None
                yield os.path.relpath(folder / setting, self.trees.in_base(Path.cwd())) if is_file else setting
        if ":" in backend and self.commit:
            class_name = backend.rpartition(":")[2]
            definition = re.compile(rf"^class +{re.escape(class_name)}\b", re.MULTILINE)
            for file in removed_since(self.trees.checkout, self.commit, "*.py"):
                theirs = self.trees.in_base(file)
                if theirs.is_file() and definition.search(theirs.read_text(errors="replace")):
                    yield f"{os.path.relpath(file)}:{class_name}"

    def _from_here(self, backend: str) -> str:
        """A file of the repository goes by its path from here, since each side and node has the tree elsewhere."""
        parts = split_file_backend(backend)
        if parts is None or not self._is_in_project(parts[0]):
            return backend
        file, class_name = parts
        if self.side == "candidate" and not self.trees.in_candidate(file).is_file():
            return backend  # git ignores it, so only the checkout has it
        return f"{os.path.relpath(file)}:{class_name}"

    def _is_in_project(self, file: Path) -> bool:
        """An environment may lie in the checkout too. Its packages are the same for both sides."""
        if not file.is_relative_to(self.trees.checkout) or file.is_relative_to(self.trees.base):
            return False
        return not _PACKAGE_FOLDERS.intersection(file.relative_to(self.trees.checkout).parts)

    def _only_the_checkout_has(self, backend: str, backend_file: Path) -> bool:
        """Through an editable install, the base can import a module that the change adds."""
        if backend in BUILT_IN or split_file_backend(backend):
            return False
        file = backend_file.resolve()
        if not self._is_in_project(file) or self.trees.in_base(file).exists():
            return False
        return not is_ignored(self.trees.checkout, file)

    def _require_own_files(self, files: list[str]) -> None:
        """A base that runs the candidate's code would be as slow as the candidate."""
        for file in filter(self._is_in_project, (Path(file).resolve() for file in files if os.path.isabs(file))):
            own = self.trees.in_base(file)
            differs = own.is_file() and not filecmp.cmp(own, file, shallow=False)
            is_built_in_place = file.suffix == ".so" and not own.exists() and own.parent.is_dir()
            if differs or is_built_in_place:
                raise UnavailableError(
                    f"the base would load the candidate's {file}, through a package that is installed from the"
                    " checkout. Give --build, so that each side installs its own."
                )
