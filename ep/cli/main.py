"""The entry point: picks the command, and turns errors into messages and exit statuses."""

import sys
from importlib import import_module

import typer

from ep.contract.errors import Error, Status

# Each lives in ep.cli.<name with a "_command" suffix if it is a keyword>, as `command`: a function or a Typer.
COMMANDS = (
    "suite", "check", "replay", "selftest", "bench", "import", "baseline", "gate", "calibrate", "history",
    "doctor", "backends", "init", "explain", "trace",
)  # fmt: skip


def build_app(names: tuple[str, ...]) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

    @app.callback()
    def ep() -> None:
        """Check, time and gate expert-parallel dispatch and combine kernels.

        Exit status: 0 passed, 1 wrong result or regression, 2 bad usage or input, 3 could not judge.
        """

    for name in names:
        command = import_module("ep.cli.import_command" if name == "import" else f"ep.cli.{name}").command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def main() -> None:
    # Only the chosen command is imported, so that the light ones start fast.
    chosen = tuple(name for name in sys.argv[1:2] if name in COMMANDS)
    try:
        build_app(chosen or COMMANDS)(prog_name="ep")
    except Error as error:
        print(f"ep: {error}", file=sys.stderr)
        sys.exit(error.status)
    except OSError as error:
        print(f"ep: {error}", file=sys.stderr)
        sys.exit(Status.USAGE)
