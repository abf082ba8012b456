"""A probe report, as typed results, as tables and as JSON."""

from __future__ import annotations

import dataclasses
import html
import json
import statistics
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.probes.geometry import Geometry
from vortex_kernels.tables import Table

_FORMAT = "vortex_kernels.probe"
_VERSION = 1


@dataclass(frozen=True)
class Measurement:
    """`value` is the median of several samples, and `low` and `high` are their extremes."""

    name: str
    value: float
    low: float
    high: float
    unit: str
    description: str


@dataclass(frozen=True)
class KernelUse:
    """What the compiler gave a kernel. `blocks_per_sm` comes from the driver, and needs a GPU."""

    name: str
    registers: int
    spilled_bytes: int
    blocks_per_sm: int | None


@dataclass(frozen=True)
class AttentionCeiling:
    """The TFLOP/s that fill the tensor cores, and the `ex2` unit at one use for each score."""

    head_dim: int
    precision: str
    tensor_tflops: float
    ex2_tflops: float

    @property
    def tflops(self) -> float:
        return min(self.tensor_tflops, self.ex2_tflops)


@dataclass(frozen=True, repr=False)
class Report:
    """`gpu` is None where nothing ran. `skipped` gives the reason for each probe that could not."""

    gpu: str | None
    arch: str
    versions: dict[str, str]
    geometry: Geometry
    kernels: dict[str, KernelUse]
    measurements: dict[str, Measurement]
    skipped: dict[str, str]
    ceilings: tuple[AttentionCeiling, ...]
    conclusions: tuple[str, ...]

    def to_json(self) -> str:
        fields = dataclasses.asdict(self)
        lists = {name: list(fields[name].values()) for name in ("kernels", "measurements")}
        return json.dumps({"format": _FORMAT, "version": _VERSION, **fields, **lists}, indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> Report:
        try:
            fields = json.loads(text)
            found = fields.pop("format"), fields.pop("version")
            if found == (_FORMAT, _VERSION):
                typed = {
                    "geometry": Geometry(**fields["geometry"]),
                    "kernels": {k["name"]: KernelUse(**k) for k in fields["kernels"]},
                    "measurements": {m["name"]: Measurement(**m) for m in fields["measurements"]},
                    "ceilings": tuple(AttentionCeiling(**c) for c in fields["ceilings"]),
                    "conclusions": tuple(fields["conclusions"]),
                }
                return cls(**fields | typed)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise UnsupportedInput(f"text is not a probe report's JSON: {error!r}") from None
        raise UnsupportedInput(
            f"text has format {found[0]!r}, version {found[1]!r}; "
            f"accepted: {_FORMAT!r}, version {_VERSION}"
        )

    def __repr__(self) -> str:
        points = (textwrap.fill(f"- {c}", 100, subsequent_indent="  ") for c in self.conclusions)
        tables = (table.text() for table in self._tables())
        return "\n\n".join([self._title(), *tables, "\n".join(["For a kernel's design:", *points])])

    def _repr_html_(self) -> str:
        tables = "".join(table.html() for table in self._tables())
        points = "".join(f"<li>{html.escape(point)}</li>" for point in self.conclusions)
        title = html.escape(self._title())
        return f"<p><b>{title}</b></p>{tables}<p>For a kernel's design:</p><ul>{points}</ul>"

    def _title(self) -> str:
        if self.gpu is None:
            return f"Compiled for {self.arch}. No kernel ran."
        return f"{self.gpu}, {self.arch}"

    def _tables(self) -> Iterator[Table]:
        measurements = [
            (
                m.name,
                _figure(m.value),
                m.unit,
                f"{_figure(m.low)} to {_figure(m.high)}",
                m.description,
            )
            for m in self.measurements.values()
        ]
        kernels = [
            (
                k.name,
                k.registers,
                k.spilled_bytes,
                "" if k.blocks_per_sm is None else k.blocks_per_sm,
            )
            for k in self.kernels.values()
        ]
        ceilings = [
            (c.head_dim, c.precision, *map(round, (c.tensor_tflops, c.ex2_tflops, c.tflops)))
            for c in self.ceilings
        ]
        tables = (
            Table(("probe", "median", "unit", "range", "of"), "<><><", measurements),
            Table(("not run", "because"), "<<", list(self.skipped.items())),
            Table(("kernel", "registers", "spilled bytes", "blocks per SM"), "<>>>", kernels),
            Table(
                ("head dim", "attention", "tensor limit", "ex2 limit", "TFLOP/s"), "><>>>", ceilings
            ),
        )
        return (table for table in tables if table.rows)


def measurement(name: str, samples: Iterable[float], unit: str, description: str) -> Measurement:
    values = [float(sample) for sample in samples]
    return Measurement(name, statistics.median(values), min(values), max(values), unit, description)


def _figure(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"
