import json

import pytest

from vortex_kernels import timing
from vortex_kernels.bench import cases, plot, results
from vortex_kernels.bench.shapes import ATTENTION
from vortex_kernels.errors import WrongResult

CEILINGS = results.Ceilings(gemm_tflops=700.0, copy_gbps=3000.0)


def test_flops_count_both_products_and_halve_when_causal():
    assert ATTENTION["4k"].flops == 2 * 4 * 16 * 4096**2 * (128 + 128)
    assert ATTENTION["mla"].flops == 128 * 4096**2 * (192 + 128)


def test_the_mean_needs_every_shape_and_counts_nothing_else():
    rows = [results.Result(n, "SDPA", 1, 1, 4.0 if i % 2 else 1.0) for i, n in enumerate(ATTENTION)]
    other = results.Result("concat-8k", "torch.cat", 1, 9, 9)
    assert results.attention_mean([*rows, other]) == pytest.approx(2)
    assert results.attention_mean(rows[1:]) is None


def test_version_1_of_the_json():
    row = results.Result("4k", "SDPA", 0.8, 1.0, 1.25, 687.0, "TFLOP/s", 0.98)
    assert json.loads(json.dumps(results.document({"gpu": "H100"}, CEILINGS, [row]))) == {
        "format": "vortex_kernels.bench",
        "version": 1,
        "machine": {"gpu": "H100"},
        "ceilings": {"gemm_tflops": 700.0, "copy_gbps": 3000.0},
        "results": [
            {
                "name": "4k",
                "baseline": "SDPA",
                "ours_ms": 0.8,
                "baseline_ms": 1.0,
                "speedup": 1.25,
                "rate": 687.0,
                "unit": "TFLOP/s",
                "share_of_ceiling": 0.98,
            }
        ],
        "attention_geometric_mean": None,
    }


def test_interleaving_cancels_a_drifting_clock(monkeypatch):
    slots = []

    def slowing_gpu(work, calls, prepare):
        slots.append(work)
        return [work() * (1 + len(slots) / 10)]

    monkeypatch.setattr(timing, "l2_flush", lambda: None)
    monkeypatch.setattr(timing, "_gpu_ms", slowing_gpu)
    assert timing.compare(lambda: 2.0, lambda: 3.0).speedup == pytest.approx(1.5)


def test_the_plot_has_a_line_for_each_kernel(tmp_path):
    pytest.importorskip("matplotlib")
    rows = [results.Result(name, "SDPA", 1.0, 2.0, 2.0, 900.0) for name in cases.GROUPS["lengths"]]
    plot.draw(rows, "A $GPU$ <&>", tmp_path / "speed.svg")
    drawn = (tmp_path / "speed.svg").read_text()
    assert all(f">{text}</text>" in drawn for text in ("SDPA", "exact", "int8", "64k"))
    assert "A $GPU$ &lt;&amp;&gt;" in drawn


@pytest.mark.hopper
def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(cases, "attention", lambda q, k, v, **_: v)
    with pytest.raises(WrongResult, match="gpt2"):
        cases.DEFAULT["gpt2"]("gpt2", CEILINGS)
