import functools

import pytest
import torch

import vortex_kernels as vk
from vortex_kernels import probes
from vortex_kernels.jit import KERNELS_DIR, target
from vortex_kernels.probes import expected, pipeline
from vortex_kernels.probes.geometry import handoff_constants
from vortex_kernels.probes.limits import Feature

pytestmark = pytest.mark.gpu

DEFAULT = probes.Geometry()
OTHER = probes.Geometry(1, 3, 5, slots=3, key_bytes=48, value_bytes=20_000, score_bytes=16)
GEOMETRIES = [pytest.param(DEFAULT, id="default"), pytest.param(OTHER, id="other")]
HANDOFFS = {
    "named": probes.launch_handoff_probe,
    "mbarrier": probes.launch_mbarrier_handoff_probe,
    "per warp": functools.partial(probes.launch_mbarrier_handoff_probe, per_warp=True),
}


def needs(feature):
    if reason := feature.missing_on(target.current_arch()):
        pytest.skip(reason)


@pytest.fixture(params=HANDOFFS)
def handoff(request):
    if request.param != "named":
        needs(Feature.MBARRIER)
    return HANDOFFS[request.param]


def test_1000_epochs(handoff, poisoned_outputs):
    result = handoff(700, 1000, True)
    assert (result.dtype, result.is_cuda) == (torch.int64, True)
    assert result.tolist() == [[1000, 8499288, 0, 128]] * 700
    assert handoff(65_536, 2, False).tolist() == [[2, 0, 0, 128]] * 65_536


@pytest.mark.parametrize("geometry", [*GEOMETRIES, pytest.param(probes.Geometry(slots=1), id="1")])
def test_any_count_of_epochs(handoff, geometry, poisoned_outputs):
    for epochs in (2, 3, 4, 5, 7, 301):
        row = expected.handoff(epochs, True, geometry).tolist()
        assert handoff(3, epochs, True, geometry=geometry).tolist() == [row] * 3


WAIT = "      Signals::wait(shared, slot, round);\n"
CHECK = "      if (payload) tally.check(shared.slots[slot], epoch);\n"
FREE = "      Signals::send(shared, SLOTS + slot);\n"
FAULTS = {
    "reads before the slot is ready": CHECK + WAIT + FREE,
    "frees the slot before it reads": WAIT + FREE + "__nanosleep(5000);" + CHECK,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_handoff_shows_as_mismatches(handoff, fault, monkeypatch):
    source = (KERNELS_DIR / pipeline.HANDOFF_SOURCE).read_text()
    assert WAIT + CHECK + FREE in source
    source = source.replace(WAIT + CHECK + FREE, FAULTS[fault])
    faulty = vk.Template(source, "faulty", include_dirs=[KERNELS_DIR / "probes"])
    module = faulty.specialize(**handoff_constants(DEFAULT))
    monkeypatch.setattr(pipeline, "shipped_module", lambda *_, **__: module)
    result = handoff(8, 1000, True)
    assert (result[:, 2] > 0).all()
    assert result[:, [0, 3]].tolist() == [[1000, 128]] * 8


@pytest.mark.parametrize(("geometry", "chains"), [(DEFAULT, 1), (DEFAULT, 8), (OTHER, 3)])
@pytest.mark.parametrize("mode", [0, 1, 2])
def test_tensor_issue(mode, geometry, chains, poisoned_outputs):
    needs(Feature.INT8_MMA if mode == 1 else Feature.FP8)
    for iterations in (1, 13, 1024, 1025, 2048, 100_003):
        values, clocks = probes.launch_tensor_issue_probe(
            5, iterations, mode, chains=chains, geometry=geometry
        )
        assert values.tolist() == [expected.tensor_issue(iterations, mode, geometry).tolist()] * 5
        assert (clocks.shape, clocks.dtype) == ((5, geometry.warps, 2), torch.int64)
        assert (clocks[..., 0] > 0).all()
        # The clocks enclose the work: no warp issues more than one instruction in each.
        assert (clocks.diff()[..., 0] >= (values != 0) * iterations * chains).all()


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("role", [0, 1, 2])
def test_registers(role, geometry, poisoned_outputs):
    for iterations in (1, 2, 10_001):
        result = probes.launch_register_probe(300, iterations, role, geometry=geometry)
        assert result.dtype == torch.float32
        assert result.cpu().equal(expected.registers(300, iterations, role, geometry))


@pytest.mark.hopper
def test_attributes():
    rows = probes.probe_kernel_attributes(50 * 1024)
    assert (rows.shape, rows.dtype, rows.device.type) == ((6, 8), torch.int64, "cpu")
    registers, static, local, threads, binary, ptx, dynamic, resident = rows.T.tolist()
    compiled = probes.report(arch="sm_90a").kernels.values()
    assert registers == [kernel.registers for kernel in compiled]
    assert 48 < registers[3] < 128 < min(registers[4:])
    assert static == local == [0] * 6
    assert (threads, binary, ptx) == ([320] * 6, [90] * 6, [90] * 6)
    assert dynamic == [227 * 1024] * 2 + [48 * 1024] * 4
    assert resident[:2] + resident[3:] == [4, 4, 3, 1, 1]


def test_asking_applies_to_the_handoffs_only_and_disturbs_no_launch(handoff):
    limit = torch.cuda.get_device_properties().shared_memory_per_block_optin
    answers = []
    for size in (0, limit, 0):
        answers.append(probes.probe_kernel_attributes(size))
        assert handoff(1, 1000, True).tolist() == [[1000, 8499288, 0, 128]]
    assert answers[0].equal(answers[2])
    assert answers[0][2:].equal(answers[1][2:])
    assert answers[0][0, 7] > answers[1][0, 7] == 1


@pytest.mark.hopper
def test_the_current_stream_and_graph_replay():
    def launch_all():
        return [
            *(handoff(2, 10, True) for handoff in HANDOFFS.values()),
            probes.launch_tensor_issue_probe(2, 10, 0, device="cuda:0")[0],
            probes.launch_register_probe(2, 10, 2, device=0),
        ]

    eager = launch_all()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # Only launches on its own stream are captured.
        captured = launch_all()
    for result in captured:
        result.fill_(-1)
    graph.replay()
    assert all(map(torch.equal, captured, eager))
