"""The settings that communication libraries read."""

import os
import re
from contextlib import suppress
from pathlib import Path

_SETTING = re.compile(r"(NCCL|OFI|TORCH_NCCL|NVSHMEM|FI|EP)_\w+|CUDA_(DEVICE_MAX_CONNECTIONS|LAUNCH_BLOCKING)")
_SECRET = re.compile(r"(^|_)(TOKEN|PAT|AUTH)(_|$)|SECRET|PASSW|CREDENTIAL|(_|API)KEY(_|$)")
# These differ between runs, nodes or checkouts of one setup, and would read as a change of software.
_INCIDENTAL = re.compile(r"DEBUG|DUMP|_LOG|HOSTID|COMM_ID|^EP_(CI_|FIELD_DATA|PYTHON|VENV)|_(DIR|PATH|HOME|ROOT)$")


def read_settings(root: Path = Path("/")) -> dict[str, str]:
    """The environment over NCCL's two configuration files, in NCCL's order of precedence."""
    found: dict[str, str] = {}
    user_file = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    for path in (Path(user_file), root / "etc/nccl.conf"):
        with suppress(OSError):
            for line in path.read_text(errors="replace").splitlines():
                name, equals, value = line.partition("=")
                if equals:
                    found.setdefault(name, value)
    found |= os.environ
    return {name: value for name, value in sorted(found.items()) if _SETTING.fullmatch(name.upper())}


def recorded(settings: dict[str, str]) -> dict[str, str]:
    """What may go into results, which get published: nothing that looks like a secret or an address."""
    return {
        name: value
        for name, value in settings.items()
        if name.isupper() and not (_SECRET.search(name) or _INCIDENTAL.search(name) or "://" in value)
    }
