"""A small decoder that serves requests as they join and leave, under one CUDA graph.

Each step takes a chunk of the new prompts beside one token of every other request. Then many
rollouts follow one long prompt, with and without sharing its pages. The weights are random. On a
machine with no GPU, this runs the CPU reference, with a short prompt and no graph.
"""

import functools
import itertools
import time

import torch
from torch import nn

import vortex_kernels as vk

VOCABULARY, WIDTH, LAYERS, HEADS, KV_HEADS, DIM = 500, 512, 2, 8, 2, 64
SEATS, CHUNK, PAGE, MOST_PAGES = 3, 16, 16, 8  # requests at once, and the sizes for each
ROLLOUTS, PROMPT, ANSWER = (64, 16_384, 64) if torch.cuda.is_available() else (4, 128, 16)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = (nn.Embedding(n, WIDTH) for n in (VOCABULARY, PROMPT + ANSWER))
        self.qkv, self.out = (
            nn.ModuleList(nn.Linear(WIDTH, heads * DIM) for _ in range(LAYERS))
            for heads in (HEADS + 2 * KV_HEADS, HEADS)
        )
        self.norm, self.logits = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, positions, attend):
        x = self.words(tokens) + self.places(positions)
        for layer, (qkv, out) in enumerate(zip(self.qkv, self.out, strict=True)):
            heads = 3 * qkv(self.norm(x)).unflatten(1, (-1, DIM))
            x = x + out(attend(layer, *heads.split([HEADS, KV_HEADS, KV_HEADS], 1)).flatten(1))
        return self.logits(self.norm(x))


def paged(caches, table, lengths, starts, longest, layer, q, k, v):
    cache = *caches[layer], table, lengths
    vk.append_to_cache(*cache, k, v, cu_seqlens=starts)
    return vk.paged_attention(q, *cache, cu_seqlens_q=starts, max_seqlen_q=longest)


def unpaged(layer, *qkv):
    batched = (x.transpose(0, 1)[None] for x in qkv)
    out = nn.functional.scaled_dot_product_attention(*batched, is_causal=True, enable_gqa=True)
    return out[0].transpose(0, 1)


class Request:
    def __init__(self, prompt, answer):
        self.tokens, self.end = torch.randint(VOCABULARY, (prompt,)).tolist(), prompt + answer
        self.pages, self.logits = [], []  # There are logits for each token in the cache.


def fill(tensor, values):
    """The graph holds the tensor's address, so it is changed in place."""
    tensor.copy_(torch.tensor(values + [0] * (len(tensor) - len(values))))


def serve(running):
    spans = [range(len(r.logits), min(len(r.logits) + CHUNK, len(r.tokens))) for r in running]
    for seat, (request, span) in enumerate(zip(running, spans, strict=True)):
        if span.stop > PAGE * len(request.pages):
            request.pages.append(free_pages.pop())
        fill(table[seat], request.pages)
    counts = [len(span) for span in spans] + [0] * (SEATS - len(running))
    fill(tokens, [r.tokens[i] for r, span in zip(running, spans, strict=True) for i in span])
    fill(positions, [i for span in spans for i in span])
    fill(lengths, [span.stop for span in spans])
    fill(starts, [0, *itertools.accumulate(counts)])
    for request, own in zip(running, step()[: sum(counts)].clone().split(counts), strict=False):
        request.logits += own
        if len(request.logits) == len(request.tokens):
            request.tokens.append(int(own[-1].argmax()))


def graphed(*inputs):
    """Returns what runs the model on these tensors as they then are."""
    if device == "cpu":
        return lambda: model(*inputs)
    model(*inputs)  # The first call compiles the kernels, for batches of every shape.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = model(*inputs)
    return lambda: graph.replay() or logits


def new_caches(pages):
    return torch.empty(LAYERS, 2, pages, PAGE, KV_HEADS, DIM, dtype=torch.bfloat16, device=device)


def roll_out(prompt, share):
    """Returns the first logits of the rollouts, and their tokens a second."""
    table = torch.arange(ROLLOUTS * (PROMPT + ANSWER) // PAGE, device=device).int()
    caches, table = new_caches(len(table)), table.view(ROLLOUTS, -1)
    lengths = table.new_full([ROLLOUTS], PROMPT)
    prefill = functools.partial(paged, caches, table[:1], lengths[:1], None, PROMPT)
    model(prompt, torch.arange(PROMPT, device=device), prefill)
    first, others = table[:1, : PROMPT // PAGE], table[1:, : PROMPT // PAGE]
    if share:
        others.copy_(first)  # The kernels see this for themselves.
    else:
        caches[:, :, others] = caches[:, :, first]

    tokens, positions = torch.arange(ROLLOUTS, device=device), lengths.clone()
    step = graphed(
        tokens, positions, functools.partial(paged, caches, table, lengths.add_(1), None, 1)
    )
    first_logits, start = step().cpu().clone(), time.perf_counter()
    for _ in range(ANSWER):
        torch.argmax(step(), 1, out=tokens)
        positions += 1
        lengths += 1
    tokens.tolist()  # Waits for the GPU.
    return first_logits, ROLLOUTS * ANSWER / (time.perf_counter() - start)


device = "cuda" if torch.cuda.is_available() else "cpu"
torch.set_grad_enabled(False)
model = Decoder().to(device, torch.bfloat16)
free_pages = list(range(SEATS * MOST_PAGES))
caches = new_caches(len(free_pages))
tokens, positions, table, lengths, starts = (
    torch.zeros(shape, dtype=torch.int32, device=device)
    for shape in (SEATS * CHUNK, SEATS * CHUNK, (SEATS, MOST_PAGES), SEATS, SEATS + 1)
)
step = graphed(tokens, positions, functools.partial(paged, caches, table, lengths, starts, CHUNK))

requests = [Request(*sizes) for sizes in ((70, 9), (3, 25), (20, 4), (45, 12), (1, 7), (100, 5))]
while running := [r for r in requests if len(r.tokens) < r.end][:SEATS]:
    serve(running)
    free_pages += [page for r in running if len(r.tokens) == r.end for page in r.pages]

for request in requests:
    whole = torch.tensor(request.tokens[:-1], device=device)
    expected = model(whole, torch.arange(len(whole), device=device), unpaged)
    torch.testing.assert_close(torch.stack(request.logits), expected, atol=0.05, rtol=0.02)
print(f"The logits of {len(requests)} requests match an unpaged run on {device}")

prompt = torch.randint(VOCABULARY, (PROMPT,), device=device)
(apart, slow), (shared, fast) = (roll_out(prompt, share) for share in (False, True))
torch.testing.assert_close(shared, apart, atol=0.05, rtol=0.02)
print(f"{ROLLOUTS} rollouts: {slow:,.0f} tokens a second, and {fast:,.0f} with the prompt shared")
