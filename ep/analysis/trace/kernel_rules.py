"""Sorts kernels into components by name: the user's rules first, then those of kernel_rules.toml."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ep.contract.errors import InputError
from ep.files import parse_toml, read_bytes

COMPONENTS = ("attention", "collective", "linear_norm_rope", "moe", "other", "output_head", "router")
PARTS_OF_COLLECTIVE = ("dispatch", "combine")
LABELS = COMPONENTS + PARTS_OF_COLLECTIVE

_BUILT_IN_RULES = Path(__file__).with_name("kernel_rules.toml")
_MAX_RULES_BYTES = 1 << 20
_MATMUL = re.compile(r"(?<!fb)gemm|gemv|matmul|nvjet|^Cijk_|wvSplitK", re.IGNORECASE)

Rule = tuple[str, re.Pattern[str]]


@dataclass(frozen=True)
class Rules:
    from_user: list[Rule]
    built_in: list[Rule]

    def label(self, kernel: str) -> str:
        for rules, name in ((self.from_user, kernel), (self.built_in, kernel.replace("(anonymous namespace)::", ""))):
            for label, pattern in rules:
                if pattern.search(name):
                    return label
        return "other"

    def is_users(self, kernel: str) -> bool:
        return any(pattern.search(kernel) for _, pattern in self.from_user)

    def is_plain_matmul(self, kernel: str) -> bool:
        """A matrix product whose name does not say what it is for, and which no rule of the user's claims."""
        return not self.is_users(kernel) and self.label(kernel) == "linear_norm_rope" and bool(_MATMUL.search(kernel))


def load_rules(inline: Sequence[str] = (), path: Path | None = None) -> Rules:
    """`inline` rules read COMPONENT=REGEX. The file at `path` has the form of kernel_rules.toml."""
    from_user = []
    for text in inline:
        label, _, pattern = text.partition("=")
        from_user.append(_rule(label, pattern, f"--rule {text!r}"))
    if path is not None:
        from_user += _read_rules(path)
    return Rules(from_user=from_user, built_in=_read_rules(_BUILT_IN_RULES))


def _read_rules(path: Path) -> list[Rule]:
    data = read_bytes(path, _MAX_RULES_BYTES)
    try:
        table = parse_toml(data, path)
    except InputError as error:
        raise InputError(f"{error}. Its lines read like moe = ['my_kernel']") from None
    rules = []
    for label, patterns in table.items():
        if not isinstance(patterns, list):
            patterns = [patterns]
        rules += [_rule(label, pattern, str(path)) for pattern in patterns]
    return rules


def _rule(label: str, pattern: object, source: str) -> Rule:
    label = label.strip().lower()
    if label not in LABELS:
        raise InputError(f"{source}: {label!r} is not a component; choose from {', '.join(LABELS)}")
    if not isinstance(pattern, str) or not pattern:
        raise InputError(f"{source}: {label} needs a regular expression, as text")
    try:
        return label, re.compile(pattern, re.IGNORECASE)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"{source}: {pattern!r} is not a regular expression: {error}") from None
