"""Unmodified published models, cut at random, against a loop that uses nothing of Lanista."""

import copy

import pytest
import torch
from plans import assert_as_plain, in_float64, momentum, plan_for, task_on, train_by
from ranks import launch
from torch import nn
from torch.nn import functional


def resnet(dropout):
    from torchvision.models.resnet import BasicBlock, ResNet

    class Narrow(ResNet):
        def _make_layer(self, block, planes, *args, **kwargs):
            return super()._make_layer(block, planes // 32, *args, **kwargs)

    model = Narrow(BasicBlock, [1, 1, 1, 1])
    model.fc = nn.Linear(16, 3)
    return model, [(torch.randn(rows, 3, 33, 33), torch.randint(3, (rows,))) for rows in (4, 3)]


def texts(labels_of):
    batches = []
    for rows, length in (5, 16), (5, 9), (2, 24):
        tokens, mask = torch.randint(1, 30, (rows, length)), torch.arange(length) < torch.randint(3, length, (rows, 1))
        batches.append({"input_ids": tokens, "attention_mask": mask.long(), "labels": labels_of(tokens, mask)})
    return batches


def gpt2(dropout):
    from transformers import GPT2Config, GPT2LMHeadModel

    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    config = GPT2Config(
        vocab_size=30, n_positions=24, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0, **rates
    )
    return GPT2LMHeadModel(config), texts(lambda tokens, mask: tokens.masked_fill(~mask, -100))


def bert(dropout):
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"vocab_size": 30, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = BertConfig(**sizes, intermediate_size=8, hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout)
    return BertForSequenceClassification(config), texts(lambda tokens, mask: tokens[:, 0] % 2)


class Tagger(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embed, self.last = nn.Embedding(9, 4, sparse=False), nn.Linear(8, 3)
        self.first = nn.LSTM(4, 4, 2, batch_first=True, dropout=dropout, bidirectional=True)

    def forward(self, tokens):
        return self.last(self.first(self.embed(tokens))[0]).transpose(1, 2)


def lstm(dropout):
    return Tagger(dropout), [(torch.randint(9, (5, length)), torch.randint(3, (5, length))) for length in (7, 4)]


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(self.block(*sizes) for sizes in ((2, 2), (2, 4), (4, 4)))
        self.up = nn.ModuleList(self.block(*sizes) for sizes in ((8, 2), (4, 4)))

    @staticmethod
    def block(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.ReLU(inplace=True))

    def forward(self, x):
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for block in self.up:
            x = block(torch.cat([functional.interpolate(x, scale_factor=2), skips.pop()], 1))
        return x


def unet(dropout):
    return UNet(), [(torch.randn(rows, 2, 8, 8), torch.randint(4, (rows, 8, 8))) for rows in (8, 2)]


def own_loss(model, batch, choose=None):
    if isinstance(batch, dict):
        return model(**batch).loss, None
    return functional.cross_entropy(model(batch[0]), batch[1]), None


def plain_loop(model, batches):
    optimizer = momentum(model.parameters(), None)
    for batch in batches:
        optimizer.zero_grad()
        own_loss(model.train(), batch)[0].backward()
        optimizer.step()
    return model


def check_all(group):
    for number, make in enumerate((resnet, gpt2, bert, lstm, unet)):
        schedule = ("zero-bubble", "1f1b", "interleaved")[(number + group.size) % 3]
        mode, parts = "any" if schedule == "1f1b" else None, 1 if make is resnet else 3
        tolerance = 1e-6 if make is gpt2 else 1e-9  # its loss is taken in float32
        with in_float64(seed := 10 * group.size + number):
            # After a step from rest, the change in the weights is the gradient.
            model, batches = make(dropout=0.0)
            task = task_on(batches, step=own_loss, valid=None, epochs=1)
            plain = plain_loop(copy.deepcopy(model), batches)
            learner = train_by(plan_for(model, task, group.size, schedule, parts, seed, mode), model, task, group)
            assert learner.reason is None, learner.reason
            if group.rank == 0:
                torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=tolerance, atol=tolerance)
            if group.size == 2:
                model, batches = make(dropout=0.1)
                task = task_on(batches[:2], step=own_loss, epochs=1)
                plan = plan_for(model, task, group.size, schedule, parts, seed + 1, mode)
                assert_as_plain(plan, model, task, group, tolerance=tolerance)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_five_models_train_as_in_the_plain_loop(size):
    launch(check_all, size, timeout=120)
