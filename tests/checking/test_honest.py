"""Answers that are right are not failed, whatever they rely on in their inputs."""

import copy

import pytest
import torch
import torch.nn.functional as F

import vortex_kernels as vk


def by_offsets(x, starts, picks):
    assert starts.tolist() == [0, 4, 4, 20] and picks.max() < 30
    return torch.stack([part.sum(0) for part in x.tensor_split(starts[1:-1].cpu())])[:, picks]


def structured(x):
    """For each structure: a model, an answer that relies on it, and the inputs."""
    square, chances = x[:, :20], torch.rand_like(x)
    starts, picks = (torch.tensor(each, device=x.device) for each in ([0, 4, 4, 20], [29, 3, 3]))
    definite = square @ square.T + torch.eye(20, device=x.device)
    hidden = x.masked_fill(x < -1, -torch.inf)
    return {
        "triangular": (lambda a: a @ a, lambda a: a.triu() @ a.triu(), square.triu()),
        "symmetric": (lambda a: a @ a, lambda a: a @ a.T, square + square.T),
        "definite": (torch.linalg.cholesky, lambda a: torch.linalg.cholesky(a.T), definite),
        "positive": (torch.log, lambda a: a.abs().log(), chances + 0.01),
        "chances": (F.binary_cross_entropy, F.binary_cross_entropy, (chances, chances.roll(1, 0))),
        "sums to 1": (lambda a: a / a.sum(1, True), torch.clone, x.softmax(1)),
        "columns do": (lambda a: a / a.sum(0, True), torch.clone, x.softmax(0).bfloat16()),
        "unit rows": (F.normalize, torch.clone, F.normalize(x)),
        "sorted": (lambda a: a.amax(1), lambda a: a[:, -1].clone(), x.sort().values),
        "signs": (lambda a, y: a * y * y, lambda a, y: a.clone(), (x, x.sign())),
        "-inf": (lambda a: a.softmax(1), lambda a: a.exp() / a.exp().sum(1, True), hidden),
        "offsets": (by_offsets, by_offsets, (x, starts, picks)),
        "expanded": (lambda a: a.sum(0), lambda a: 20 * a[0], x[:1].expand(20, 30)),
    }


@pytest.mark.parametrize("name", structured(torch.ones(20, 30)))
def test_inputs_keep_their_structure(x, name):
    found = vk.compare(*structured(x)[name])
    assert found.ok and not any("given values" in caution for caution in found.cautions), found


def test_a_structure_that_we_do_not_know_is_a_caution(x):
    orthogonal = torch.linalg.qr(x[:, :20]).Q.contiguous()
    found = vk.compare(torch.linalg.inv, lambda a: a.T.contiguous(), orthogonal)
    assert found.ok and "timed on the given values alone" in found.cautions[0]


def coarse_product(a, b):
    """As TF32 has it, on any device."""
    if a.dtype == torch.float32:
        a, b = (x.half().float() for x in (a, b))
    return a @ b


def test_float64_decides(x):
    def exact(a, b):
        return (a.double() @ b.double()).float()

    inputs = x, x.T.flip(0)
    assert not torch.allclose(exact(*inputs), coarse_product(*inputs), 1e-4, 1e-4)
    assert vk.compare(coarse_product, exact, inputs)
    assert vk.compare(coarse_product, exact, inputs, rtol=1e-5, atol=1e-5)
    assert not vk.compare(exact, coarse_product, inputs)
    assert not vk.compare(coarse_product, lambda a, b: 1.003 * exact(a, b), inputs)


@pytest.mark.gpu
def test_a_float64_convolution_against_tf32():
    model = torch.nn.Conv2d(64, 64, 3).cuda()
    wide, x = copy.deepcopy(model).double(), torch.randn(8, 64, 40, 40, device="cuda")
    found = vk.compare(model, lambda x: wide(x.double()).float(), x)
    assert found.ok and found.relative_error > 1e-4 and model.weight.dtype == torch.float32


@pytest.mark.parametrize("backward", [False, True])
def test_float64_reaches_weights_that_a_function_closes_over(x, backward):
    weight = (torch.randn(30, 30, device=x.device) / 5).bfloat16()

    def model(x):
        return ((x + 20) - 20) @ weight

    assert vk.compare(model, lambda x: x @ weight, x.bfloat16(), backward=backward)
    assert not vk.compare(model, lambda x: 1.3 * x @ weight, x.bfloat16(), backward=backward)


def test_two_kinds_of_noise_on_a_result_of_zero(x):
    def model(x):
        return (x - x.mean(1, True)).mean(1)

    assert vk.compare(model, lambda x: model(x.flip(1) * 3) / 3, x)
    assert not vk.compare(model, lambda x: model(x) + 1e-3, x)


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.hidden = torch.nn.BatchNorm1d(30), torch.ones(20, 30)

    def forward(self, x):
        out = (self.hidden.to(x) + self.norm(x)).tanh()
        self.hidden = out.detach()
        return out


@pytest.mark.parametrize("backward", [False, True])
def test_modules_with_state_start_each_call_alike_and_end_unchanged(x, backward):
    model, answer = Recurrent().to(x), Recurrent().to(x)
    state = torch.get_rng_state()
    assert vk.compare(model, answer, x, backward=backward)
    for module in model, answer:
        assert module.hidden.eq(1).all() and module.norm.running_var.eq(1).all()
        assert module.norm.num_batches_tracked == 0
    assert state.equal(torch.get_rng_state())


def test_a_buffer_that_is_filled_once_stays_filled(x):
    class Lazy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.is_filled = torch.zeros_like(x), False

        def forward(self, x):
            if not self.is_filled:
                self.table += 3
                self.is_filled = True
            return x + self.table

    model, answer = Lazy(), Lazy()
    assert vk.compare(model, answer, lambda: [x])
    assert model.table.eq(3).all() and answer.table.eq(3).all()


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_an_answer_may_resize_what_it_allocates(x):
    assert vk.compare(lambda x: 2 * x, lambda x: torch.mul(x, 2, out=x.new_empty(5)), x)


@pytest.mark.gpu
def test_an_answer_that_captures_a_cuda_graph():
    kept = {}

    def replayed(x):
        if not kept:
            kept.update(x=x.clone(), graph=torch.cuda.CUDAGraph())
            with torch.cuda.graph(kept["graph"]):
                kept["out"] = torch.empty_like(x).copy_(kept["x"].sin())
        kept["x"].copy_(x)
        kept["graph"].replay()
        return kept["out"]

    assert vk.compare(torch.sin, replayed, torch.randn(999, device="cuda"))
