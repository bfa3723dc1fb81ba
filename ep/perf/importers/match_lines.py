"""Searches a log with the user's patterns, in a process of its own that is stopped if a pattern takes too long.

This file is run as a script, and uses only the standard library.
"""

import json
import re
import signal
import sys


def main() -> None:
    request = json.load(sys.stdin)
    signal.alarm(request["seconds"])  # so that it ends even if its parent was killed
    patterns = [re.compile(pattern) for pattern in request["patterns"]]
    for number, line in request["lines"]:
        matches = [found for pattern in patterns for found in pattern.finditer(line)]
        for found in sorted(matches, key=lambda found: found.start()):
            if groups := {name: text for name, text in found.groupdict().items() if text}:
                print(json.dumps([number, groups]))


if __name__ == "__main__":
    main()
