"""Split inline PTX into instructions."""

import re
from dataclasses import dataclass
from functools import cache

from ep.interpreter import Unmodelled

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_LABEL = re.compile(r"([\w$%.]+)\s*:(?!:)")
_STATEMENT = re.compile(r"(?:@\s*(?P<negated>!?)\s*(?P<guard>[\w$%]+)\s+)?(?P<name>[\w.:]+)\s*(?P<operands>[^;]*);")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*")
_DECLARATIONS = (".reg", ".pragma", ".loc")


@dataclass(frozen=True)
class Instruction:
    """`@!p ld.acquire.sys.b32 a, [b];` has the opcode "ld", three modifiers, two operands and a negated guard."""

    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]
    guard: str | None

    def one_of(self, choices: tuple[str, ...], default: str) -> str:
        """Its modifier of this kind, since PTX takes them in any order."""
        return next((modifier for modifier in self.modifiers if modifier in choices), default)

    def unmodelled(self) -> Unmodelled:
        return Unmodelled(f"the PTX instruction {'.'.join((self.opcode, *self.modifiers))}")


@dataclass(frozen=True)
class Program:
    instructions: tuple[Instruction, ...]
    labels: dict[str, int]


@cache
def parse(text: str) -> Program:
    """Braces are dropped, so a register or a label has one meaning in the whole text."""
    rest = _COMMENT.sub("", text).replace("${:uid}", "").replace("%=", "").replace("%%", "%")
    rest = re.sub(r"\$\{(\d+)\}", r"$\1", rest)
    instructions: list[Instruction] = []
    labels: dict[str, int] = {}
    while rest := rest.lstrip("{}; \t\r\n"):
        if label := _LABEL.match(rest):
            if label[1] in labels:
                raise Unmodelled(f"inline PTX that has the label {label[1]} twice")
            labels[label[1]] = len(instructions)
            rest = rest[label.end() :]
            continue
        statement = _STATEMENT.match(rest)
        if not statement:
            raise Unmodelled(f"the inline assembly {rest.splitlines()[0]!r}")
        rest = rest[statement.end() :]
        if statement["name"].startswith(_DECLARATIONS):
            continue
        opcode, *modifiers = statement["name"].split(".")
        operands = tuple(operand.strip() for operand in _OPERAND.findall(statement["operands"]))
        guard = statement["guard"] and statement["negated"] + statement["guard"]
        instructions.append(Instruction(opcode, tuple(modifiers), operands, guard))
    return Program(tuple(instructions), labels)
