"""Small transformers that predict the next character of Shakespeare."""

import lzma
from pathlib import Path

import torch
from torch import nn

from benchmarks.workloads.workload import Workload, split

CONTEXT = 64


class CharacterModel(nn.Module):
    def __init__(self, choose, vocabulary):
        super().__init__()
        width, heads = choose("width", [32, 64, 96, 128]), choose("heads", [1, 2, 4])
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(CONTEXT, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(choose("depth", [1, 2, 3]))
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)
        if choose("tied", [False, True]):
            self.head.weight = self.tokens.weight
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(CONTEXT))

    def forward(self, text):
        x = self.tokens(text) + self.positions(torch.arange(text.shape[1], device=text.device))
        for layer in self.layers:
            x = layer(x, self.mask, is_causal=True)
        return self.head(self.norm(x))


def next_character_loss(outputs, targets):
    return nn.functional.cross_entropy(outputs.flatten(0, 1), targets.flatten())


def char_transformer(data: Path):
    text = torch.tensor(list(lzma.decompress((data / "tinyshakespeare.txt.xz").read_bytes())))
    alphabet, text = text.unique(return_inverse=True)
    windows = text.unfold(0, CONTEXT + 1, CONTEXT)[: 4096 + 256]
    train, valid = split((windows[:, :-1].contiguous(), windows[:, 1:].contiguous()), 4096)

    def network(choose):
        return CharacterModel(choose, len(alphabet))

    return Workload(network, train, valid, 32, candidates=12, epochs=1, loss=next_character_loss)
