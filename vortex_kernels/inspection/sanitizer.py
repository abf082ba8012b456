"""`sanitize`, which runs compute-sanitizer and reads its report."""

from __future__ import annotations

import collections
import inspect
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from vortex_kernels.checking.activity import short_name
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.inspection import launch
from vortex_kernels.jit.build import toolchain
from vortex_kernels.tables import Displayed, Table

Tool = Literal["memcheck", "racecheck", "initcheck", "synccheck"]

_OPTIONS = (
    *("--target-processes=application-only", "--report-api-errors=no", "--show-backtrace=device"),
    "--print-limit=1000",
    "--launch-timeout=0",  # By default it gives up if importing torch takes over ten seconds.
)
_PADDING = "--padding=4096"  # Without it, an overrun could land in the next tensor.
_MARGIN = "========="
# As in "at kernel(float *)+0x1a0 in file.cu:12".
_FRAME = re.compile(
    r"(?:\bat|Frame:) (?P<kernel>.+?)\+0x\w+(?: in (?P<file>.+?):(?P<line>\d+))?( \[|$)"
)


class Place(NamedTuple):
    """A line of a source, with its text if the source is the user's."""

    file: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}: {self.text}".removesuffix(": ")


class Finding(NamedTuple):
    """One kind of fault. A race has a place for each of its accesses."""

    kind: str
    kernel: str
    places: tuple[Place, ...]
    times: int  # How often the tool reported it, up to its limit.


@dataclass(frozen=True, repr=False)
class Sanitized(Displayed):
    """What `sanitize` found. It is true if the call ended well, with no finding."""

    tool: str
    findings: tuple[Finding, ...]
    error: str | None  # The exception, the crash or the time limit that ended the call.
    log: str  # All that compute-sanitizer wrote.

    @property
    def ok(self) -> bool:
        return not self.findings and self.error is None

    def __bool__(self) -> bool:
        return self.ok

    def _parts(self) -> list[str | Table]:
        if not self.findings:
            return [f"{self.tool} found nothing" + (f", but {self.error}" if self.error else ".")]
        parts: list[str | Table] = []
        for kind, kernel, places, times in self.findings:
            parts.append(f"{self.tool}, {times:,}x: {kind}" + f", in {kernel}" * bool(kernel))
            parts += [f"  {place}" for place in places]
        return parts


def sanitize(
    function: Callable[..., Any], *inputs: Any, tool: Tool = "memcheck", timeout: float = 600.0
) -> Sanitized:
    """Runs `function(*inputs)` once under compute-sanitizer, in a child process.

    Templates and extensions are compiled again there, with line numbers.

    Args:
        tool: "memcheck" finds accesses outside a tensor, "racecheck" races in shared memory,
            "initcheck" reads of memory that nothing wrote, and "synccheck" bad barriers.
        timeout: The seconds after which the child is ended.
    """
    if tool not in get_args(Tool):
        raise UnsupportedInput(f"tool is {tool!r}; accepted: {', '.join(get_args(Tool))}")
    with launch.packed("sanitize", function, inputs, timeout) as folder:
        if (program := launch.find_tool("compute-sanitizer")) is None:
            raise UnsupportedInput(
                "compute-sanitizer was not found. Run `pip install 'cuda-toolkit[sanitizer]=="
                f"{toolchain.cuda_major()}.*'`, or point CUDA_HOME at a toolkit that has it."
            )
        (log := folder / "log").touch()
        command = [
            program,
            f"--tool={tool}",
            *_OPTIONS,
            f"--log-file={str(log).replace('%', '%%')}",
        ]
        ending = launch.run(
            command + [_PADDING] * (tool == "memcheck"),
            folder,
            "once",
            timeout,
            PYTORCH_NO_CUDA_MEMORY_CACHING="1",  # Each tensor is then an allocation of its own.
            NVCC_APPEND_FLAGS=f"{os.environ.get('NVCC_APPEND_FLAGS', '')} -lineinfo".strip(),
        )
        text = log.read_text("utf-8", "replace")
    if refusal := re.search(r"Error: ((?!Race).*(not supported|Failed to|unsupported).*)", text):
        raise UnsupportedInput(f"compute-sanitizer cannot run here: {refusal[1]}")
    error = ending.error or (None if "SUMMARY" in text else "compute-sanitizer gave no summary")
    return Sanitized(tool, read(text, ending.sources, _file_of(function)), error, text)


def read(log: str, sources: Sequence[Sequence[str]], script: Path | None) -> tuple[Finding, ...]:
    """Returns the distinct findings in a log. `script` may hold some of the sources as strings."""
    counts: collections.Counter[tuple[Any, ...]] = collections.Counter()
    for title, *rest in _records(log):
        frames = [match for line in (title, *rest) if (match := _FRAME.search(line))]
        if "Race reported" in title:
            kind = "a race in shared memory"
        elif frames or "Uninitialized" in title:
            # The innermost frame may lie in one of CUDA's own headers.
            own = [x for x in frames if _source_of(x, frames[-1]["kernel"], sources)]
            kind, frames = _kind(title, rest), [*(own or frames)[:1], *frames[-1:]]
        else:
            continue
        kernel = frames[-1]["kernel"] if frames else ""
        shown = frames if "Race" in title else frames[:1]
        places = [_place(x, kernel, sources, script) for x in shown if x["file"]]
        counts[kind, short_name(kernel), tuple(dict.fromkeys(places))] += 1
    return tuple(Finding(kind, kernel, places, n) for (kind, kernel, places), n in counts.items())


def _records(log: str) -> Iterator[list[str]]:
    """Yields the lines of each report, which begins with one that is not indented."""
    lines = [x.removeprefix(_MARGIN)[1:] for x in log.splitlines() if x.startswith(_MARGIN)]
    for record in re.split(r"\n(?=\S)", "\n".join(lines)):
        yield record.strip().splitlines() or [""]


def _kind(title: str, lines: Sequence[str]) -> str:
    """Returns what is wrong, without the distances that differ from one thread to the next."""
    kind = re.sub(r" at 0x\w+|\.$", "", title[0].lower() + title[1:]).replace("__", "")
    text = " ".join(lines)
    if beside := re.search(r"(after|before) the nearest allocation at \w+ of size ([\d,]+)", text):
        side = "past the end" if beside[1] == "after" else "before the start"
        return f"{kind}, {side} of an allocation of {beside[2]} bytes"
    return kind + ", at a misaligned address" * ("is misaligned" in text)


def _source_of(frame: re.Match[str], kernel: str, sources: Sequence[Sequence[str]]) -> Any:
    """Returns the source that a frame lies in. Several may have its name, but not its kernel."""
    named = [x for x in sources if x[0] == os.path.basename(frame["file"] or "")]
    word = re.compile(rf"\b{re.escape(short_name(kernel).rpartition('::')[2])}\b")
    return max(named, key=lambda source: bool(word.search(source[2])), default=None)


def _place(
    frame: re.Match[str], kernel: str, sources: Sequence[Sequence[str]], script: Path | None
) -> Place:
    line = int(frame["line"])
    if not (source := _source_of(frame, kernel, sources)):
        return Place(frame["file"], line, "")
    _, name, text = source
    shown = "".join(text.split("\n")[line - 1 : line]).strip()
    if script and (at := (whole := script.read_text("utf-8", "replace")).find(text)) >= 0:
        return Place(str(script), line + whole.count("\n", 0, at), shown)
    return Place(name, line, shown)


def _file_of(function: Any) -> Path | None:
    code = getattr(inspect.unwrap(getattr(function, "forward", function)), "__code__", None)
    return Path(code.co_filename) if code and os.path.isfile(code.co_filename) else None
