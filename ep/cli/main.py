"""The entry point: picks the command, and turns errors into messages and exit statuses."""

import atexit
import gc
import io
import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

import typer

from ep.contract.errors import Error, Status, UnavailableError, describe_error, status_of
from ep.contract.printable import one_line

# The module of each command. It has `command`: a function or a Typer.
_MODULES = {
    "suite": "ep.cli.suite",
    "accept": "ep.cli.accept",
    "check": "ep.cli.check",
    "replay": "ep.cli.replay",
    "selftest": "ep.cli.selftest",
    "bench": "ep.cli.perf.bench",
    "sweep": "ep.cli.perf.sweep",
    "import": "ep.cli.perf.import_command",
    "baseline": "ep.cli.perf.baseline",
    "gate": "ep.cli.perf.gate",
    "bisect": "ep.cli.perf.bisect",
    "calibrate": "ep.cli.perf.calibrate",
    "history": "ep.cli.perf.history",
    "doctor": "ep.cli.doctor",
    "backends": "ep.cli.backends",
    "init": "ep.cli.init",
    "explain": "ep.cli.explain",
    "trace": "ep.cli.trace",
}
COMMANDS = tuple(_MODULES)


def build_app(names: tuple[str, ...]) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

    @app.callback()
    def ep() -> None:
        """Check, time and gate expert-parallel dispatch and combine kernels.

        Exit status: 0 passed, 1 wrong result or regression, 2 bad usage or input, 3 could not judge.
        """

    for name in names:
        command = import_module(_MODULES[name]).command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(_without_early_exit(command))
    return app


def _without_early_exit(command: Callable[..., None]) -> Callable[..., None]:
    """Commands end by returning or by typer.Exit. A backend's sys.exit() must not end one as a pass."""

    @wraps(command)
    def guarded(**options: Any) -> None:
        try:
            command(**options)
        except SystemExit as error:
            if error.code == Status.UNJUDGED:  # as a signal's handler ends a command
                raise
            raise UnavailableError(describe_error(error)) from error

    return guarded


def main() -> None:
    atexit.register(gc.freeze)  # collecting torch's objects on the way out takes most of a second
    # Only the chosen command is imported, so that the light ones start fast.
    chosen = tuple(name for name in sys.argv[1:2] if name in COMMANDS)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as on stderr: no message may be lost for its encoding
    try:
        build_app(chosen or COMMANDS)(prog_name="ep")
    except (Error, OSError) as error:
        for line in f"ep: {error}".splitlines():
            print(one_line(line), file=sys.stderr)
        sys.exit(status_of(error))
