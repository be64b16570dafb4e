"""The three models of Mirhoseini et al. (2017), profiled on the meta device, and the machine that they used."""

import dataclasses

import torch
from torch import nn

import lanista
from lanista.planning import Cluster, Device, Link

WIDTH, STEPS, FLOPS, LAUNCH = 1024, 40, 2e12, 0.01
"""FLOPS is our guess of what one GPU of a Tesla K80 sustains, and LAUNCH of the ms to start an operation."""


class Unrolled(nn.Module):
    """Layers of LSTM cells, unrolled, so that each cell at each step is an operation."""

    def __init__(self, words, layers, width):
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.cells = nn.ModuleList(nn.LSTMCell(width, width) for _ in range(layers))

    def forward(self, tokens, states):
        x = self.embedding(tokens)
        for layer, cell in enumerate(self.cells):
            states[layer] = cell(x, states[layer])
            x = states[layer][0]
        return x


class LanguageModel(nn.Module):
    """Two layers of 2048, after Zaremba et al. (2014)."""

    def __init__(self, words=10_000, width=2 * WIDTH, layers=2):
        super().__init__()
        self.rnn, self.softmax = Unrolled(words, layers, width), nn.Linear(width, words)

    def forward(self, tokens):
        states, loss = [None] * len(self.rnn.cells), 0
        for step in range(STEPS):
            logits = self.softmax(self.rnn(tokens[:, step], states))
            loss = loss + nn.functional.cross_entropy(logits, tokens[:, step + 1])
        return loss


class Translator(nn.Module):
    """Two layers each way, with attention, whose result is not fed back to the decoder."""

    def __init__(self, words=32_000):
        super().__init__()
        self.encoder, self.decoder = Unrolled(words, 2, WIDTH), Unrolled(words, 2, WIDTH)
        self.query, self.combine = nn.Linear(WIDTH, WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.softmax = nn.Linear(WIDTH, words)

    def forward(self, source, target):
        states, loss = [None, None], 0
        memory = torch.stack([self.encoder(source[:, step], states) for step in range(STEPS)], 1)
        for step in range(STEPS):
            hidden = self.decoder(target[:, step], states)
            weights = torch.bmm(memory, self.query(hidden)[:, :, None]).softmax(1)
            context = torch.bmm(weights.mT, memory)[:, 0]
            logits = self.softmax(self.combine(torch.cat([hidden, context], 1)).tanh())
            loss = loss + nn.functional.cross_entropy(logits, target[:, step + 1])
        return loss


def profile_of(name):
    from torchvision import models

    with torch.device("meta"):
        tokens = torch.zeros(64, STEPS + 1, dtype=torch.long)
        plain = {"aux_logits": False, "init_weights": False}
        model, example = {
            "rnnlm": lambda: (LanguageModel(), tokens),
            "nmt": lambda: (Translator(), (tokens, tokens.clone())),
            "inception": lambda: (models.inception_v3(**plain), torch.zeros(32, 3, 299, 299)),
            "googlenet": lambda: (models.googlenet(**plain), torch.zeros(64, 3, 224, 224)),
            "deep": lambda: (LanguageModel(20_000, WIDTH, 6), tokens),
            "resnet": lambda: (models.resnet18(), torch.zeros(64, 3, 224, 224)),
            "squeezenet": lambda: (models.squeezenet1_1(), torch.zeros(64, 3, 224, 224)),
            "resnet50": lambda: (models.resnet50(), torch.zeros(32, 3, 224, 224)),
            "narrow": lambda: (LanguageModel(32_000, WIDTH // 2, 4), tokens),
        }[name]()
    profile = lanista.profile(model, example, flops=FLOPS)
    nodes = [
        dataclasses.replace(node, forward=node.forward + LAUNCH, backward=node.backward + LAUNCH * bool(node.backward))
        for node in profile.nodes
    ]
    return dataclasses.replace(profile, nodes=nodes)


def machine(accelerators, memory="12GB", bandwidth="6GB/s"):
    """Accelerators on PCIe, and a CPU a sixth as fast, as it was for Inception in the paper."""
    devices = [Device(memory)] * accelerators + [Device("50GB", speed=1 / 6, kind="cpu")]
    return Cluster(devices, Link(bandwidth, "50us"))
