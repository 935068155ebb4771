"""The baseline of `candle_torch`: greedy decoding with a Llama of SmolLM2-135M's shape under `torch.cuda.graph`.

The arguments are the tokens of a round and the rows of the cache. For each line of input, it decodes one round and
prints the seconds that this took.
"""

import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

TOKENS, ROWS = map(int, sys.argv[1:])
LAYERS, HIDDEN, INNER, VOCABULARY, HEADS, KV_HEADS, SIZE = 30, 576, 1536, 49152, 9, 3, 64
FUSED = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]

torch.manual_seed(0)
torch.set_default_device("cuda")
torch.set_grad_enabled(False)


def weight(outputs: int, inputs: int, gain: float = 1.0) -> Tensor:
    return (torch.randn(outputs, inputs) * gain / inputs**0.5).bfloat16()


def norm_weight() -> Tensor:
    return (0.9 + 0.2 * torch.rand(HIDDEN)).bfloat16()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.addcmul(x * cos, x.roll(SIZE // 2, -1), sin)


class Layer:
    def __init__(self) -> None:
        self.attention_norm, self.mlp_norm = norm_weight(), norm_weight()
        self.q, self.o = weight(HEADS * SIZE, HIDDEN, 2), weight(HIDDEN, HEADS * SIZE)
        self.k, self.v = weight(KV_HEADS * SIZE, HIDDEN, 2), weight(KV_HEADS * SIZE, HIDDEN)
        self.gate, self.up, self.down = weight(INNER, HIDDEN), weight(INNER, HIDDEN), weight(HIDDEN, INNER)
        self.keys, self.values = torch.zeros(2, 1, KV_HEADS, ROWS, SIZE, dtype=torch.bfloat16)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        normed = F.rms_norm(x, (HIDDEN,), self.attention_norm, 1e-5)
        # The heads that share keys are the rows of one query, so the cache is not repeated.
        q, k, v = (F.linear(normed, w).view(1, KV_HEADS, -1, SIZE) for w in (self.q, self.k, self.v))
        self.keys.index_copy_(2, position, rotate(k, cos, sin))
        self.values.index_copy_(2, position, v)
        mixed = F.scaled_dot_product_attention(rotate(q, cos, sin), self.keys, self.values, attn_mask=mask)
        x = x + F.linear(mixed.reshape(1, -1), self.o)
        normed = F.rms_norm(x, (HIDDEN,), self.mlp_norm, 1e-5)
        return x + F.linear(F.silu(F.linear(normed, self.gate)) * F.linear(normed, self.up), self.down)


embeddings, layers, last_norm = weight(VOCABULARY, HIDDEN), [Layer() for _ in range(LAYERS)], norm_weight()
angles = torch.outer(torch.arange(ROWS), 100_000 ** (-torch.arange(0, SIZE, 2) / SIZE))
cosines, sines = angles.cos().repeat(1, 2).bfloat16(), torch.cat([-angles.sin(), angles.sin()], 1).bfloat16()
masks = torch.full((ROWS, ROWS), -torch.inf, dtype=torch.bfloat16).triu(1)
token, position = torch.zeros(1, dtype=torch.long), torch.zeros(1, dtype=torch.long)


def step() -> None:
    x, cos, sin = embeddings[token], cosines[position], sines[position]
    mask = masks[position].expand(1, KV_HEADS, HEADS // KV_HEADS, ROWS).contiguous()
    for layer in layers:
        x = layer.forward(x, cos, sin, mask)
    torch.argmax(F.linear(F.rms_norm(x, (HIDDEN,), last_norm, 1e-5), embeddings), -1, out=token)
    position.add_(1)


def decode(run: Callable[[], None]) -> tuple[list[int], float]:
    token.fill_(1)
    position.zero_()
    torch.cuda.synchronize()
    tokens, start = [], time.perf_counter()
    for _ in range(TOKENS):
        run()
        tokens.append(int(token.item()))
    return tokens, time.perf_counter() - start


graph = torch.cuda.CUDAGraph()
with sdpa_kernel(FUSED):
    expected, _ = decode(step)
    with torch.cuda.graph(graph):
        step()
for _request in sys.stdin:
    decoded, seconds = decode(graph.replay)
    if decoded != expected:
        sys.exit("the tokens of PyTorch's graph differ from its eager ones")
    print(seconds, flush=True)
