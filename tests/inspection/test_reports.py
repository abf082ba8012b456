"""Reading what the tools write. The logs have the form of CUDA 13.0's."""

import pytest

from vortex_kernels.inspection import profiler, sanitizer

SOURCES = [
    ("kernel.src.cu", "other.cu", "void elsewhere() {}"),
    ("kernel.src.cu", "mine.cu", "void mine() {\n  first;\n  second;\n}"),
]
KERNEL = "mine(float *, const float *, int)+0xf0"


def findings(*lines, script=None):
    log = "".join(f"========= {x}\n" for x in ("COMPUTE-SANITIZER", *lines, "ERROR SUMMARY: 1"))
    return sanitizer.read(log, SOURCES, script)


def overrun(distance):
    return (
        "Invalid __global__ write of size 4 bytes",
        f"    at {KERNEL} in kernel.src.cu:2",
        "    by thread (0,0,0) in block (1,0,0)",
        "    Access to 0x7fcc40801800 is out of bounds",
        f"    and is {distance} bytes after the nearest allocation at 0x7f0 of size 1,024 bytes",
        "",
    )


def test_the_threads_of_one_fault_are_one_finding():
    ending = "Error: process didn't terminate successfully"
    kind = "invalid global write of size 4 bytes, past the end of an allocation of 1,024 bytes"
    assert findings(*overrun(1), *overrun(5), ending) == (
        (kind, "mine", (("mine.cu", 2, "first;"),), 2),
    )
    assert findings() == ()


def test_a_source_in_a_script_has_the_scripts_line(tmp_path):
    (script := tmp_path / "script.py").write_text(f'\n\nsource = """{SOURCES[1][2]}"""')
    assert findings(*overrun(1), script=script)[0].places == ((str(script), 4, "first;"),)


def test_a_race_has_both_lines():
    (race,) = findings(
        f"Error: Race reported between Write access at {KERNEL} in kernel.src.cu:2",
        f"    and Read access at {KERNEL} in kernel.src.cu:3 [1024 hazards]",
    )
    assert [place.text for place in race.places] == ["first;", "second;"]


def counters(*launches):
    metrics = profiler._METRICS
    rows = [["Kernel Name", *metrics.values()], ["", *("%" for _ in metrics)]]
    usual = dict.fromkeys(metrics, 10) | {"nanoseconds": 10**6, "busy": 99, "occupancy": 80}
    rows += [[name, *(f"{x:,}" for x in (usual | own).values())] for name, own in launches]
    lines = ["==PROF== Connected", *(",".join(f'"{x}"' for x in row) for row in rows)]
    return profiler.from_counters("\n".join(lines))


def test_launches_count_by_their_time():
    quick, slow = {"memory": 10}, {"memory": 90, "nanoseconds": 3 * 10**6}
    first, second = counters(
        ("b(int)", {}), ("void a<1, 2>(int)", quick), ("void a<1, 2>(int)", slow)
    )
    assert first[:3] == ("a", 2, 4) and first.memory == pytest.approx(0.7) and second.name == "b"


@pytest.mark.parametrize(
    ("shares", "words"),
    [
        ({"memory": 70, "l2": 90}, "memory's bandwidth"),
        ({"tensor_cores": 80, "memory": 65}, "tensor cores"),
        ({"l1": 80}, "bank conflicts"),
        ({"nanoseconds": 3000}, "so short"),
        ({"busy": 25}, "idle for 75%"),
        ({"occupancy": 12}, "too few warps"),
        ({}, "no unit near its peak"),
    ],
)
def test_what_bounds_a_kernel(shares, words):
    assert words in counters(("a", shares))[0].bound
