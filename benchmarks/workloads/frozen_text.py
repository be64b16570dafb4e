"""Heads of several kinds on a frozen sentence encoder."""

from pathlib import Path

import pandas as pd
import torch
from torch import nn
from transformers import AutoModel, AutoTokenizer
from transformers.utils import logging

from benchmarks.workloads.workload import Workload, codes, split

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
FEATURES, INTENTS, TOKENS = 384, 77, 24


class Head(nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.kind = choose("head", ["convolution", "gru", "pooling", "attention"])
        width = choose("width", [32, 64, 128])
        if self.kind == "convolution":
            self.layer = nn.Conv1d(FEATURES, width, choose("kernel", [1, 3]), padding="same")
        elif self.kind == "gru":
            self.layer = nn.GRU(FEATURES, width, batch_first=True)
        else:
            self.layer = nn.Linear(FEATURES, width)
        if self.kind == "attention":
            self.score = nn.Linear(width, 1)
        self.output = nn.Sequential(nn.Dropout(0.1), nn.Linear(width, INTENTS))

    def forward(self, states, mask):
        present = mask.unsqueeze(-1).float()
        if self.kind == "convolution":
            pooled = (self.layer(states.transpose(1, 2)).relu() * present.transpose(1, 2)).max(2).values
        elif self.kind == "gru":
            pooled = (self.layer(states)[0] * present).sum(1) / present.sum(1)
        elif self.kind == "pooling":
            pooled = self.layer((states * present).sum(1) / present.sum(1)).relu()
        else:
            hidden = self.layer(states).tanh()
            pooled = (self.score(hidden).masked_fill(present == 0, -1e9).softmax(1) * hidden).sum(1)
        return self.output(pooled)


class Classifier(nn.Module):
    def __init__(self, encoder, head):
        super().__init__()
        self.encoder, self.head = encoder, head

    def train(self, mode=True):
        super().train(mode)
        self.encoder.eval()
        return self

    def forward(self, tokens, mask):
        return self.head(self.encoder(input_ids=tokens, attention_mask=mask).last_hidden_state, mask)


def frozen_text(data: Path):
    logging.disable_progress_bar()
    frame = pd.read_csv(data / "banking77_train.csv.xz")
    frame = frame.assign(label=codes(frame["category"]).numpy()).sample(512 + 128, random_state=0)
    tokenizer, encoder = AutoTokenizer.from_pretrained(ENCODER), AutoModel.from_pretrained(ENCODER)
    encoder.requires_grad_(False).eval()
    text = tokenizer(list(frame["text"]), padding="max_length", truncation=True, max_length=TOKENS, return_tensors="pt")
    columns = text["input_ids"], text["attention_mask"], torch.tensor(frame["label"].to_numpy())

    def features(tokens, mask):
        return encoder.to(tokens.device)(input_ids=tokens, attention_mask=mask).last_hidden_state, mask

    return Workload(
        lambda choose: Classifier(encoder, Head(choose)),
        *split(columns, 512),
        32,
        candidates=12,
        epochs=3,
        frozen_features=features,
        after_features=Head,
    )
