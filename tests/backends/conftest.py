import sys

import pytest

from ep.cli.main import main


@pytest.fixture
def ep_cli(monkeypatch, capsys):
    """Run `ep ARGS` in this process, and return its status, stdout and stderr."""

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["ep", *map(str, args)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return (stopped.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty working directory. What is imported from it is forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def install(project):
    """Make a distribution with these metadata files look installed."""

    def add(name, files):
        folder = project / "site" / f"{name}-1.0.dist-info"
        folder.mkdir(parents=True)
        for file, text in {"METADATA": f"Name: {name}\nVersion: 1.0\n", **files}.items():
            (folder / file).write_text(text)
        sys.path.insert(0, str(folder.parent))
        return folder.parent

    return add
