"""The user's own code as the compiler saw it: macros expanded, and only the branches taken."""

from __future__ import annotations

import bisect
import re
from collections.abc import Callable

from vortex_kernels.jit.build.source import TEMPLATE_ALIAS
from vortex_kernels.jit.build.text.scan import Scan

# `# line "file" flags`, where a flag of 1 enters a file and 2 returns to one.
_LINE_MARKER = re.compile(r'\n# (\d+) "(.*)"( [12])?[ \d]*(?=\n)')
# What vortex/bind.cuh makes of VORTEX_ENTRY.
_ENTRY_MARK = '#pragma GCC diagnostic ignored "-Wendif-labels"'


class Preprocessed:
    """Made from the preprocessor's output. `is_users` tells the user's headers by their names."""

    def __init__(self, output: str, is_users: Callable[[str], bool]) -> None:
        self.bound = {int(index) for index in re.findall(r"int vortex_call_(\d+)\(", output)}
        self._starts: list[int] = []
        self._places: list[tuple[str, int, bool]] = []  # file, line, whether in the template
        pieces, length, template_depth = [], 0, None
        entered = [""]  # Each open file has the name that it was entered by, whatever #line says.
        parts = iter(_LINE_MARKER.split(output)[1:])
        for line, file, flag, text in zip(parts, parts, parts, parts, strict=True):
            entered = {" 1": [*entered, file], " 2": entered[:-1]}.get(flag, entered)
            depth = len(entered)
            if file == TEMPLATE_ALIAS:
                template_depth = depth
            elif file == "bindings":
                break
            # The depth finds the template even after a #line of its own.
            if depth == template_depth or (template_depth is not None and is_users(entered[-1])):
                text = text.replace("__attribute__((global))", "__global__")
                pieces.append(text.replace(_ENTRY_MARK, "VORTEX_ENTRY"))
                self._starts.append(length)
                self._places.append((file, int(line) - 1, depth == template_depth))
                length += len(pieces[-1])
        self.scan = Scan("".join(pieces))

    def place(self, offset: int) -> str:
        """As nvcc writes one."""
        piece = bisect.bisect(self._starts, offset) - 1
        file, first_line, _ = self._places[piece]
        lines = self.scan.text.count("\n", self._starts[piece], offset)
        return f"{file}({first_line + lines})"

    def is_in_template(self, offset: int) -> bool:
        return self._places[bisect.bisect(self._starts, offset) - 1][2]
