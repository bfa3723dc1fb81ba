"""The commands of ci/flow."""

import argparse
import signal
import sys
from pathlib import Path

from flows import github
from flows.commands import UNJUDGED, USAGE, FlowError
from flows.comment import comment_on_legs
from flows.leg import MODES, prepare, run_leg
from flows.nightly import record
from flows.pickup import watch
from flows.proposal import propose
from flows.pull_request import approved, check, plan, required
from flows.runner_types import RunnerType, find_type, one_machine


def main() -> int:
    arguments = _parser().parse_args()
    # A cancelled job unwinds, so that what it started is ended.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, _cancelled)
    try:
        return arguments.act(arguments)
    except (FlowError, OSError) as error:
        github.annotate("error", str(error))
        github.add_summary(github.fenced(str(error)))
        return getattr(error, "status", USAGE)


def _cancelled(*_: object) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    sys.exit(UNJUDGED)


def _runner(given: argparse.Namespace) -> RunnerType:
    if bool(given.type) == bool(given.key):
        raise FlowError("give either a runner key, which ep doctor prints, or a type from a runners file")
    return find_type(given.runners, given.type) if given.type else one_machine(given.key, given.provisional == "true")


def _leg(given: argparse.Namespace) -> int:
    options = [f"--{name}={value}" for name in ("baselines", "backend", "build") if (value := getattr(given, name))]
    options += [f"--case={pattern.strip()}" for pattern in given.cases.splitlines() if pattern.strip()]
    return run_leg(_runner(given), given.mode, given.out, options + given.more)


def _parser() -> argparse.ArgumentParser:
    # An empty value means that none was given, which is how a workflow passes an input that was left out.
    options: dict[str, dict] = {
        "--runners": {"type": Path, "default": Path("ci/runners.toml"), "help": "the runner matrix file"},
        "--type": {"default": "", "help": "a runner type's name in that file"},
        "--mode": {"choices": MODES, "default": "pr"},
        "--key": {"default": "", "help": "this machine's runner key, in place of --type"},
        "--provisional": {"choices": ("true", "false"), "default": "false", "help": "with --key"},
        "--out": {"type": Path, "default": Path("ep-out"), "help": "the folder for reports"},
        "--baselines": {"type": Path, "default": Path("perf_baselines")},
        "--backend": {"default": ""},
        "--build": {"default": "", "help": "the command that builds the backend"},
        "--cases": {"default": "", "help": "patterns of cases to time, one a line"},
        "--legs": {"type": Path, "help": "the folder that holds the legs' files"},
        "--site": {"type": Path, "required": True, "help": "the folder for the page"},
        "--accept": {"default": "", "help": "the reason for accepting slower times and retiring cases"},
        "types": {"help": "names of runner types, with commas between them"},
        "needs": {"help": "the workflow's toJSON(needs)"},
        "more": {"nargs": "*", "help": "after --, more options for ep suite"},
    }
    commands = {
        "check": ("validate the runners file", "--runners", lambda given: check(given.runners)),
        "plan": ("list the legs", "--runners --mode --type", lambda given: plan(given.runners, given.mode, given.type)),
        "approved": ("fail if a fork's code was not approved", "", lambda given: approved()),
        "watch": (
            "fail if no runner takes the probes of these types",
            "--runners types",
            lambda given: watch(given.runners, given.types.split(",")),
        ),
        "prepare": (
            "fetch the base commit and name a leg's caches",
            "--runners --type --key --provisional --mode",
            lambda given: prepare(_runner(given), given.mode),
        ),
        "leg": (
            "run the suite on one runner type",
            "--runners --type --key --provisional --mode --out --baselines --backend --build --cases more",
            _leg,
        ),
        "comment": (
            "put these legs into the pull request's one comment, if the token allows",
            "--legs",
            lambda given: comment_on_legs(given.legs),
        ),
        "required": (
            "fail unless every job passed and, with --legs, every enabled type left the record of a pass",
            "--runners --legs needs",
            lambda given: required(given.needs, given.runners, given.legs),
        ),
        "record": (
            "store a night's runs, write the page and update the issue",
            "--runners --legs --baselines --site",
            lambda given: record(given.runners, given.legs, given.baselines, given.site),
        ),
        "propose": (
            "open a pull request with a measured baseline",
            "--runners --type --legs --baselines --accept",
            lambda given: propose(given.runners, given.type, given.legs, given.baselines, given.accept),
        ),
    }
    parser = argparse.ArgumentParser(prog="ci/flow", description="The steps of the GitHub workflows.")
    choices = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (purpose, names, act) in commands.items():
        command = choices.add_parser(name, help=purpose, description=purpose)
        command.set_defaults(act=act)
        for option in names.split():
            argument = command.add_argument(option, **options[option])
            if option == "--legs" and name != "required":
                argument.required = True
    return parser
