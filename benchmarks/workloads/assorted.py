"""Three searches that were written after the fast paths, with layers and habits that the others lack."""

import re
from pathlib import Path

import pandas as pd
import torch
from torch import nn
from torch.nn import functional

from benchmarks.workloads.tabular import standardised
from benchmarks.workloads.workload import Workload, codes, split


class GatedBlock(nn.Module):
    def __init__(self, width, choose):
        super().__init__()
        self.norm, self.activation = (
            nn.BatchNorm1d(width),
            choose.layer("activation", {"prelu": nn.PReLU, "mish": nn.Mish}),
        )
        self.inner, self.gate = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.scale = nn.Parameter(torch.full((width,), 0.1))

    def forward(self, x):
        return x + self.scale * functional.glu(self.gate(self.activation(self.inner(self.norm(x)))))


class Periodic(nn.Module):
    """Each number becomes sines and cosines of learnt frequencies."""

    def __init__(self, features, count):
        super().__init__()
        self.frequencies = nn.Parameter(0.3 * torch.randn(features, count))

    def forward(self, x):
        angles = x.unsqueeze(-1) * self.frequencies
        return torch.cat([angles.sin(), angles.cos()], -1).flatten(1)


def gated_tables(data: Path):
    frame = pd.read_csv(data / "letter.csv.xz")
    labels, epochs = codes(frame.pop("Letter")), 5

    def network(choose):
        width, count = choose("width", [32, 64, 96]), choose("frequencies", [2, 4])
        blocks = [GatedBlock(width, choose) for _ in range(choose("depth", [1, 2, 3]))]
        return nn.Sequential(Periodic(16, count), nn.Linear(32 * count, width), *blocks, nn.Linear(width, 26))

    def optimizer(parameters, choose, **options):
        return torch.optim.SGD(parameters, choose.float("lr", 0.02, 0.3, log=True), 0.9, nesterov=True, **options)

    def one_cycle(optimizer, choose):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], total_steps=125 * epochs)

    data, loss = split((standardised(frame, 16_000), labels), 16_000), nn.CrossEntropyLoss(label_smoothing=0.1)
    return Workload(network, *data, 128, 32, epochs, optimizer, one_cycle, loss)


class IntentNet(nn.Module):
    def __init__(self, choose, words):
        super().__init__()
        width, self.kind = choose("width", [32, 64]), choose("encoder", ["mean", "convolutions", "attention"])
        self.embedding, self.dropout = (
            nn.Embedding(words, width, padding_idx=0),
            nn.Dropout(choose("dropout", [0.0, 0.2])),
        )
        if self.kind == "convolutions":
            self.filters = nn.ModuleList(nn.Conv1d(width, width, size, padding="same") for size in (1, 3))
        elif self.kind == "attention":
            self.keys, self.query = nn.Linear(width, width), nn.Parameter(torch.randn(width) / width**0.5)
        self.head = nn.Linear(width * (1 + (self.kind == "convolutions")), 77)

    def forward(self, tokens):
        x, mask = self.embedding(tokens), tokens != 0
        if self.kind == "mean":
            pooled = (x * mask.unsqueeze(-1)).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
        elif self.kind == "convolutions":
            pooled = torch.cat([layer(x.transpose(1, 2)).relu().max(2).values for layer in self.filters], 1)
        else:
            scores = torch.einsum("btd,d->bt", self.keys(x).tanh(), self.query).masked_fill(~mask, -1e4)
            pooled = torch.einsum("bt,btd->bd", scores.softmax(1), x)
        return self.head(self.dropout(functional.normalize(pooled) * 8))


def intents(data: Path):
    frame = pd.read_csv(data / "banking77_train.csv.xz").sample(frac=1, random_state=0)
    numbers, tokens = {"": 0}, torch.zeros(len(frame), 24, dtype=torch.long)
    for row, text in zip(tokens, frame["text"], strict=True):
        words = [numbers.setdefault(word, len(numbers)) for word in re.findall(r"\w+", text.lower())[:24]]
        row[: len(words)] = torch.tensor(words)
    train, valid = split((tokens, codes(frame["category"])), 8960)
    return Workload(lambda choose: IntentNet(choose, len(numbers)), train, valid, 64, candidates=32, epochs=4)


class MixerBlock(nn.Module):
    def __init__(self, width, patches, is_spatial):
        super().__init__()
        self.first, self.second, self.is_spatial = nn.GroupNorm(4, width), nn.GroupNorm(1, width), is_spatial
        self.tokens = nn.Conv2d(width, width, 3, padding=1, groups=width) if is_spatial else nn.Linear(patches, patches)
        self.channels = nn.Sequential(nn.Conv2d(width, 2 * width, 1), nn.SiLU(), nn.Conv2d(2 * width, width, 1))

    def forward(self, x):
        y = self.first(x)
        x = x + (self.tokens(y) if self.is_spatial else self.tokens(y.flatten(2)).reshape(x.shape))
        return x + self.channels(self.second(x))


def mixers(data: Path):
    from benchmarks.workloads.vision import fashion, normalised

    def network(choose):
        width, patch = choose("width", [16, 32, 48]), choose("patch", [4, 7])
        kinds = [choose(f"spatial{index}", [False, True]) for index in range(choose("depth", [1, 2, 3]))]
        blocks = [MixerBlock(width, (28 // patch) ** 2, kind) for kind in kinds]
        return nn.Sequential(
            nn.Conv2d(1, width, patch, patch), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)
        )

    train, valid = normalised(*fashion(data, "train", 6400)), normalised(*fashion(data, "t10k", 1024))
    return Workload(network, train, valid, 64, candidates=24, epochs=2)
