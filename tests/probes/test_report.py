import dataclasses
import json
from pathlib import Path

import pytest
import torch

import vortex_kernels as vk
from tests.support import thorough
from vortex_kernels import probes
from vortex_kernels.cli import main
from vortex_kernels.errors import WrongResult
from vortex_kernels.jit import report, target
from vortex_kernels.ops.shipped import shipped_template
from vortex_kernels.probes import conclusions, expected, hardware_limits

# Written by `vortex-kernels probe --json` on an H100. Every later release must open it.
STORED = Path(__file__).with_name("report_v1.json")


@pytest.fixture
def stored():
    return probes.Report.from_json(STORED.read_text())


def conclude(stored, changes):
    measured = stored.measurements | {
        name: probes.Measurement(name, value, value - 1, value + 1, "", "")
        for name, value in changes.items()
    }
    ceilings = conclusions.attention_ceilings(measured)
    text = conclusions.draw(stored.arch, stored.geometry, stored.kernels, measured, ceilings)
    return ceilings, " ".join(text)


def test_without_a_gpu_the_compiler_is_asked(monkeypatch, capsys):
    monkeypatch.setattr(target, "has_gpu", lambda: False)
    monkeypatch.delenv("VORTEX_ARCH", raising=False)
    assert main(["probe"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert text.startswith("Compiled for sm_90a. No kernel ran.")
    for point in ("roles fit", "not native on sm_90a", "2-5 and 6-9 are not aligned warpgroups"):
        assert point in text

    assert main(["probe", "--json"]) == 0
    found = probes.Report.from_json(capsys.readouterr().out)
    assert (found.gpu, found.measurements, found.ceilings) == (None, {}, ())
    assert [(k.spilled_bytes, k.blocks_per_sm) for k in found.kernels.values()] == [(0, None)] * 6
    assert 48 < found.kernels["score_role"].registers < 128 < found.kernels["both_roles"].registers


def test_ptxas_does_not_serialise_the_wgmma_probes():
    library = shipped_template(hardware_limits.WGMMA_SOURCE).build("sm_90a")
    assert "Performance Loss" not in report.read_report(library)
    assert not any(kernel.spilled_bytes for kernel in report.resources(library))


@pytest.mark.parametrize(
    ("arch", "kernels", "runs", "lacks"),
    [
        ("sm_75", 4, "handoff.named", {"handoff.mbarrier": "mbarrier", "rate.cvt_bf16x2": "bf16"}),
        thorough(
            "sm_80", 6, "mma.int8", {"mma.fp8": "FP8", "mma.both": "FP8", "rate.cvt_e4m3x2": "FP8"}
        ),
        thorough("sm_120", 6, "mma.fp8", {"wgmma.bf16": "wgmma"}),
    ],
)
def test_other_architectures_compile_and_say_what_they_lack(arch, kernels, runs, lacks):
    found = probes.report(arch=arch)
    assert len(found.kernels) == kernels
    assert runs not in found.skipped
    for name, feature in lacks.items():
        assert found.skipped[name].startswith(f"{arch} has no {feature}")
    assert "not native" not in str(found)


@pytest.mark.thorough
def test_roles_that_do_not_fit(capsys):
    warps = ["--loader-warps", "4", "--consumer-warps", "16"]
    assert main(["probe", "--arch", "sm_90a", *warps]) == 0
    text = capsys.readouterr().out
    assert "do not fit in the registers: each of 768 threads gets 80" in text
    assert "Warps 4-7 and 8-23 are aligned warpgroups" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--arch", "../x"], "arch is"),
        (["--slots", "0"], "slots is 0"),
        (["--device", "9"], "device is 9"),
    ],
)
def test_the_command_refuses(capsys, arguments, message):
    assert main(["probe", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_a_stored_report_opens_whole(stored):
    assert json.loads(stored.to_json()) == json.loads(STORED.read_text())
    assert all(name in str(stored) for name in (*stored.measurements, *stored.kernels))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a probe report"),
        ("[1]", "not a probe report"),
        ('{"format": "vortex_kernels.probe", "version": 1}', "geometry"),
        ('{"format": "vortex_kernels.probe", "version": 2}', "version 2; accepted"),
        ('{"format": "vortex_kernels.bench", "version": 1}', "format 'vortex_kernels.bench'"),
    ],
)
def test_other_json_is_refused(text, message):
    with pytest.raises(vk.UnsupportedInput, match=message):
        probes.Report.from_json(text)


def test_a_notebook_gets_tables_with_the_text_escaped(stored):
    tag = "<script>"
    page = dataclasses.replace(
        stored, gpu=tag, skipped={tag: tag}, conclusions=(tag,)
    )._repr_html_()
    assert page.count("<table>") == 4
    assert (page.count(tag), page.count("&lt;script&gt;")) == (0, 4)


@pytest.mark.parametrize(
    ("named", "per_warp", "verdict"),
    [(10, 20, "through named"), (20, 10, "through mbarriers, one"), (10, 11, "No barrier")],
)
def test_the_cheaper_barrier_follows_from_the_figures(stored, named, per_warp, verdict):
    changes = {"handoff.named.empty": named, "handoff.per_warp.empty": per_warp}
    assert verdict in conclude(stored, changes)[1]


@pytest.mark.parametrize(
    ("both", "verdict"), [(31, "overlap:"), (40, "overlap in part"), (50, "do not")]
)
def test_overlap_is_judged_by_throughput(stored, both, verdict):
    changes = {"mma.int8.throughput": 20, "mma.fp8.throughput": 30, "mma.both.throughput": both}
    assert f"mma.sync {verdict}" in conclude(stored, changes)[1]


def test_the_ceiling_is_the_lower_limit(stored):
    rates = {"wgmma.bf16": 700, "wgmma.int8": 1000, "wgmma.fp8": 1500, "rate.ex2_f32.per_second": 4}
    ceilings, text = conclude(stored, rates)
    assert [round(row.tflops) for row in ceilings] == [512, 700, 700, 700, 512, 1024, 1200, 1200]
    assert "Up to D=32 the limit is ex2" in text
    assert "Up to D=64 the limit is ex2" in text


@pytest.mark.hopper
def test_a_whole_report_on_a_side_stream(stored):
    random_state = torch.cuda.get_rng_state()
    with torch.cuda.stream(torch.cuda.Stream()):
        found = probes.report(device="cuda:0")
    assert torch.cuda.get_rng_state().equal(random_state)
    assert (found.gpu, found.skipped) == (torch.cuda.get_device_name(), {})
    assert set(found.measurements) >= set(stored.measurements)
    assert all(0 < m.low <= m.value <= m.high for m in found.measurements.values())
    assert found.measurements["fp8_accumulator.bits"].value == 14
    assert probes.Report.from_json(found.to_json()) == found


@pytest.mark.hopper
@pytest.mark.parametrize("check", ["handoff", "tensor_issue", "registers"])
def test_a_wrong_result_stops_the_report(monkeypatch, check):
    right = getattr(expected, check)
    monkeypatch.setattr(expected, check, lambda *arguments: right(*arguments) + 1)
    with pytest.raises(WrongResult, match="values are wrong"):
        probes.report()
