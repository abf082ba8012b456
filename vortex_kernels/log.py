"""The package's logger. INFO, the default, shows compiles, and DEBUG each kernel that is chosen."""

from __future__ import annotations

import logging
import sys


class _ToStderr(logging.Handler):
    """Writes to whatever `sys.stderr` is at the time. Notebooks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"vortex_kernels: {record.getMessage()}\n", end="", file=sys.stderr, flush=True)


logger = logging.getLogger("vortex_kernels")
logger.setLevel(logger.level or logging.INFO)
logger.addHandler(_ToStderr())
logger.propagate = False
