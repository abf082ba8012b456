"""Every operation has torch's meaning, in the generated C++ and in the PyTorch reference."""

import math
import operator
import random

import pytest
import torch
import torch.nn.functional as F

from tests.ops.attention.flex import generated
from vortex_kernels.ops.attention.reference.variant import Part
from vortex_kernels.ops.attention.variants import bounds, functions, program

SIDE = 8
OF_TWO = {"atan2", "div", "hypot", "copysign"}
WHOLE = [
    *(operator.add, operator.sub, operator.mul, torch.minimum, torch.maximum),
    *(operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift),
    lambda a, b: a // nonzero(b),
    lambda a, b: a % nonzero(b),
    lambda a, b: torch.fmod(a, nonzero(b)),
    lambda a, b: torch.div(a, nonzero(b), rounding_mode="trunc"),
    lambda a, b: a ** (b % 6),
    lambda a, b: -a + ~b,
    lambda a, b: abs(a) * b.sign(),
    lambda a, b: torch.where((a < b) | (a == 3) & ~(b >= 2), a, b),
    lambda a, b: a.clamp(0, 9) + torch.logical_xor(a, b),
    lambda a, b: a.to(torch.int8) + b.to(torch.uint8),
    lambda a, b: torch.add(a, b, alpha=3).int(),
    lambda a, b: a * 3 // 2 % 7 - (b >> 1) + (5 - a << 2),
]
SMOOTH = [
    *(operator.add, operator.sub, operator.mul, torch.logaddexp, torch.atan2),
    lambda a, b: torch.hypot(a, b + 0.1) + a.new_tensor(0.5),
    lambda a, b: a / (b * b + 1),
    lambda a, b: F.gelu(a) - F.silu(b) + F.softplus(a, beta=2),
    lambda a, b: torch.tanh(a) * b.sigmoid() + a.sin().exp() - b.cos().exp2(),
    lambda a, b: (a**2 + 1).log() + (b.square() + 1).rsqrt() + (a * a + 2) ** 0.3,
    lambda a, b: torch.lerp(a, b, 0.25) / 3 + 2 ** b.erf(),
]
OTHERS = [
    *(torch.minimum, torch.maximum, operator.truediv, operator.mod, torch.fmod),
    *(torch.hypot, lambda a, b: torch.copysign(a.detach(), b)),
    lambda a, b: a.detach() // b,
    *(operator.pow, operator.lt, operator.ne),
    lambda a, b: torch.div(a, b, rounding_mode="floor"),
    lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    lambda a, b: a.clamp(-1, 2) + F.leaky_relu(b, 0.2) + a.relu(),
    lambda a, b: a.clamp(0.5, 3.5) + a.clamp(max=1),
    lambda a, b: a.masked_fill(b.isnan() | b.isinf(), 7),
    lambda a, b: a.nan_to_num(1, 2, 3).clamp(-99, 99).long() + b.bool(),
    lambda a, b: (a.bfloat16() * 0.3 + b.bfloat16()).float(),
    lambda a, b: a.detach() * b,
    *(
        lambda a, b, name=name: getattr(torch, name)(a)
        for name in sorted(program.ON_FLOATS - OF_TWO | {"abs", "sign", "reciprocal"})
    ),
]


def nonzero(x):
    """Nor -1, by which the least integer cannot be divided."""
    return torch.where((x == 0) | (x + 1 == 0), 3, x)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], ids=["g++", "kernel"])
def check(request, tmp_path, capfd):
    """Each expression of (score, query, key) gets a head, and is compared with torch's own."""

    def run(expressions, scores, tolerance, oracle_dtype=torch.float32):
        def score_mod(s, b, h, q, k):
            result = s
            for head, expression in enumerate(expressions):  # No slope comes from another head.
                own = expression(torch.where(h == head, s, 1.0), q, k)
                result = torch.where(h == head, own.float(), result)
            return result

        text, tensors = functions.program_of(score_mod, None, torch.empty(0))
        traced, scores = program.parse(text), scores.expand(len(expressions), SIDE, SIDE).clone()
        guarded = bounds.guarded(traced).program
        part = Part(guarded, tensors, (1, *scores.shape), (0, 0), scores.device)
        part.inputs["score"] = scores
        in_pytorch = [part.value(x).expand(part.shape)[0] for x in (guarded.score, guarded.slope)]
        in_cpp = generated.run(traced, tensors, scores.to(request.param), tmp_path)
        assert "runtime error" not in capfd.readouterr().err
        places = torch.meshgrid(*[torch.arange(SIDE)] * 2, indexing="ij")
        for head, expression in enumerate(expressions):
            given = scores[head].to(oracle_dtype).requires_grad_()
            truth = expression(given, *places)
            slopes = torch.zeros_like(given)
            if truth.requires_grad:
                (slopes,) = torch.autograd.grad(truth.sum(), given)
            for values, own_slopes in (in_pytorch, in_cpp):
                for found, expected in ((values, truth), (own_slopes, slopes)):
                    torch.testing.assert_close(
                        *(found[head], expected.float()),
                        atol=tolerance,
                        rtol=tolerance,
                        equal_nan=True,
                        msg=lambda text, head=head: f"expression {head}: {text}",
                    )

    return run


def folded(whole):
    """A small number that depends on all the bits."""
    return whole.long() % 65521


@pytest.mark.parametrize("dtype", program.INTEGERS, ids=str)
def test_integers_at_their_limits(check, dtype):
    limits = torch.iinfo(dtype)
    table = torch.tensor([limits.min, limits.max, -7, -1, 0, 2, 5, 33]).to(dtype)
    each = [lambda s, q, k, f=f: folded(f(table[q], table[k])) for f in WHOLE]
    check(each, torch.zeros(()), tolerance=0)


def test_floats_at_their_limits(check):
    table = torch.tensor([-math.inf, -2.5, -0.0, 0.5, 1.0, 3.5, math.inf, math.nan])
    each = [lambda s, q, k, f=f: f(s, table[k]) for f in OTHERS]
    check(each, table[:, None], tolerance=1e-5)


def test_short_vectors(check):
    points, weights = torch.randn(SIDE, 3), torch.randn(3)
    boxes, cells = torch.randn(SIDE, SIDE, 4), torch.randint(3, (SIDE, 2))
    each = [
        lambda s, q, k: s - ((points[q] - points[k]) ** 2).sum(-1),
        lambda s, q, k: s * (points[q] * weights).mean(-1) + points[k].abs().amax(-1),
        lambda s, q, k: s * torch.linalg.vector_norm(points[q] - points[k], dim=-1),
        lambda s, q, k: s + (points[q] - points[k]).norm(p=1, dim=-1, keepdim=True)[..., 0],
        lambda s, q, k: s + points[q] @ weights + points[k].prod(-1),
        lambda s, q, k: s + boxes[q, k][..., 0] * boxes[k, q][..., 1:3].sum(-1),
        lambda s, q, k: s * sum(i * x for i, x in enumerate(boxes[q, k].unbind(-1))),
        lambda s, q, k: s * (cells[q] == cells[k]).all(-1) + (cells[q] > cells[k]).sum(-1),
        lambda s, q, k: torch.stack([s, 2 * s.sin(), (q - k) / 2], -1).square().sum(-1),
    ]
    check(each, torch.randn(SIDE, SIDE), 1e-5)


def test_a_bad_index_gives_nan_unless_it_is_discarded(check):
    table, flags, rows = torch.randn(5), torch.rand(5) < 0.5, torch.tensor([0, 1, 2, 9, 4, 0, 1, 2])

    def read(x, i, s):
        """What a function's `x[i]` stands for. The oracle is the one with whole tensors."""
        return x[i] if s.dim() == 0 else x[i.clamp(-5, 4)]

    def failing(value, where, s):
        return value if s.dim() == 0 else value + torch.where(where, math.nan, 0)

    each = [
        lambda s, q, k: failing(s + read(table, k, s), k >= 5, s),
        lambda s, q, k: failing(s + read(table, -k, s).exp(), k > 5, s),
        lambda s, q, k: failing(s + (read(table, rows[k], s) > 0), k == 3, s),
        lambda s, q, k: torch.where(k < 5, s * read(table, k, s), s),
        lambda s, q, k: s * ((k < 5) & read(flags, k, s)),
        lambda s, q, k: failing(s * ((q < 2) | read(flags, k, s)), (q >= 2) & (k >= 5), s),
    ]
    check(each, torch.randn(SIDE, SIDE), 1e-6)


def random_tree(rng, operations, leaves, depth):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(leaves)
    left, right = (random_tree(rng, operations, leaves, depth - 1) for _ in "ab")
    operation = rng.choice(operations)
    return lambda *given: operation(left(*given), right(*given))


@pytest.mark.parametrize("seed", range(3))
def test_random_expressions(check, seed):
    rng, dtypes = random.Random(seed), program.INTEGERS[1:]
    tables = [torch.randint(-100, 100, (SIDE, SIDE)).to(dtype) for dtype in dtypes]
    floats = torch.randn(SIDE)
    whole = [lambda s, q, k, table=table: table[q, k - 4] for table in tables]
    for factor, term in ((1, 0), (-1, 3), (3, -9), (2**29, 0), (-(2**33), 2**31), (2**61, 1)):
        whole += [lambda *x, i=i, a=factor, b=term: x[i] * a + b for i in (1, 2)]
    real = [lambda s, q, k: s] * 3 + [lambda s, q, k: floats[k].to(s.dtype) + (q - k) / 4]
    exact = [random_tree(rng, WHOLE, whole, 3) for _ in range(12)]
    each = [lambda *given, tree=tree: folded(tree(*given)) % 251 for tree in exact]
    each += [random_tree(rng, SMOOTH, real, 3) for _ in range(6)]
    check(each, torch.randn(SIDE, SIDE), 2e-4, torch.float64)
