import itertools

import numpy as np
import pytest
import torch
import toys
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

import lanista


class Rows(Dataset):
    def __init__(self, inputs, targets):
        self.inputs, self.targets = inputs, targets

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index].numpy(), int(self.targets[index])


class Stream(IterableDataset):
    """Refills one buffer for every batch."""

    def __init__(self, inputs, targets):
        self.inputs, self.targets = inputs, targets

    def __iter__(self):
        buffer = np.empty((16, 4))
        for inputs, targets in zip(self.inputs.split(16), self.targets.split(16), strict=True):
            buffer[:] = inputs.numpy()
            yield buffer, targets


def frame(inputs, targets):
    pandas = pytest.importorskip("pandas")
    index = range(len(inputs), 0, -1)
    return pandas.DataFrame(inputs.double().numpy(), index), pandas.Series(targets.numpy(), index)


def trained(**settings):
    model = toys.mlp()
    return model, lanista.train(model, toys.task(**settings), fuse=False).history


def assert_trains_alike(data, reference):
    (model, history), (expected_model, expected) = (trained(train=part, valid=part) for part in (data, reference))
    assert history == [pytest.approx(entry, rel=1e-5) for entry in expected]
    toys.assert_same_weights(model, expected_model, 1e-6)


SHUFFLED = {
    "list of tensors": lambda x, y: [x, y],
    "float64 and int32 NumPy": lambda x, y: (x.double().numpy(), y.int().numpy()),
    "strided and big-endian NumPy": lambda x, y: (x.flip(0).numpy()[::-1], y.numpy().astype(">i2")),
    "uint8 labels": lambda x, y: (x, y.byte()),
    "a column of float labels": lambda x, y: (x, y.float()[:, None]),
    "requires grad": lambda x, y: (x.requires_grad_(), y),
    "pandas": frame,
    "nested lists": lambda x, y: (x.tolist(), y.tolist()),
    "list of examples": lambda x, y: list(zip(x, y, strict=True)),
    "dict": lambda x, y: {"input": x, "labels": y},
    "list of dicts": lambda x, y: [{"input": row, "labels": int(label)} for row, label in zip(x, y, strict=True)],
    "TensorDataset": TensorDataset,
    "Dataset": Rows,
    "Subset": lambda x, y: Subset(TensorDataset(x.flip(0), y.flip(0)), range(len(x) - 1, -1, -1)),
    "Subset by tensor": lambda x, y: Subset(TensorDataset(x, y), torch.arange(len(x))),
    "Subset of Dataset": lambda x, y: Subset(Rows(x.repeat(2, 1), y.repeat(2)), np.arange(len(x))),
}
ORDERED = {
    "DataLoader": lambda x, y: DataLoader(Rows(x, y), 16),
    "DataLoader with workers": lambda x, y: DataLoader(TensorDataset(x, y), 16, num_workers=1),
    "IterableDataset": Stream,
    "DataLoader of IterableDataset": lambda x, y: DataLoader(Stream(x, y), batch_size=None),
}


@pytest.mark.parametrize("form", SHUFFLED)
def test_examples_train_as_tensors_do(form):
    assert_trains_alike(SHUFFLED[form](*toys.blobs(50)), toys.blobs(50))


@pytest.mark.parametrize("form", ORDERED)
def test_iterables_keep_their_own_order(form):
    inputs, targets = toys.blobs()
    assert_trains_alike(ORDERED[form](inputs, targets), list(zip(inputs.split(16), targets.split(16), strict=True)))


def test_a_frame_may_mix_numbers_and_booleans():
    inputs, targets = toys.blobs()
    inputs[:, 3] = inputs[:, 3] > 0
    features, labels = frame(inputs, targets)
    assert_trains_alike((features.astype({3: bool}), labels.astype("Int64")), (inputs, targets))


def seen_batches(data, seed=0, twins=1, **settings):
    """For each of `twins` trials, the targets of each training batch."""
    seen = [[] for _ in range(twins)]

    def space(choose):
        model = nn.Linear(1, 1)
        model.twin = choose("twin", range(twins))
        return model

    def step(model, batch, choose):
        if model.training:
            seen[model.twin].append(batch[1].tolist())
        return model(batch[0]).mean(), None

    task = toys.task(train=data, valid=numbered(), step=step, metrics=[], batch_size=4, **settings)
    for twin in range(twins):
        lanista.train(space(lanista.Choose.fixed({"twin": twin})), task, fuse=False, seed=seed)
    return seen


def numbered():
    return torch.zeros(10, 1), torch.arange(10)


def flat(batches):
    return list(itertools.chain.from_iterable(batches))


@pytest.mark.parametrize("form", [lambda x, y: (x, y), Rows])
def test_epochs_are_reshuffled_and_keep_the_short_batch(form):
    data = form(*numbered())
    (seen,) = seen_batches(data)
    assert list(map(len, seen)) == [4, 4, 2] * 2
    assert sorted(flat(seen[:3])) == sorted(flat(seen[3:])) == list(range(10))
    assert seen[:3] != seen[3:] and seen_batches(data, seed=1) != [seen]
    assert seen_batches(data, drop_last=True) == [seen[:2] + seen[3:5]]
    assert seen_batches(data, steps_per_epoch=2, epochs=3) == [seen]


@pytest.mark.parametrize("own_generator", [False, True])
@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
def test_a_shuffling_loader_gives_every_candidate_the_same_batches(options, own_generator):
    generator = torch.Generator().manual_seed(5) if own_generator else None
    loader = DataLoader(TensorDataset(*numbered()), 4, shuffle=True, generator=generator, **options)
    first, second = seen_batches(loader, twins=2)
    assert first == second and first[:3] != first[3:]
    assert sorted(flat(first[:3])) == sorted(flat(first[3:])) == list(range(10))
    if own_generator and "persistent_workers" not in options:
        assert first == [targets.tolist() for _ in range(2) for _, targets in loader]


class Endless:
    def __iter__(self):
        return ((torch.zeros(1, 1), torch.tensor([number])) for number in itertools.count())


def test_an_endless_stream_goes_on_from_epoch_to_epoch():
    assert seen_batches(Endless(), steps_per_epoch=2) == [[[0], [1], [2], [3]]]


def test_a_model_may_change_its_inputs_in_place():
    inputs, targets = toys.blobs()
    for data in ((inputs, targets), [(inputs, targets)]):
        lanista.train(nn.Sequential(nn.ReLU(inplace=True), toys.mlp()), toys.task(train=data, valid=data), fuse=False)
    assert torch.equal(inputs, toys.blobs()[0])


def pad(sequences):
    return pad_sequence(sequences, batch_first=True), pad_sequence(sequences, batch_first=True, padding_value=-100)


class Tagger(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens).transpose(1, 2)


def test_sequences_of_varying_length_are_scored_by_token():
    sequences = [torch.arange(length) % 5 for length in (3, 9, 4, 2, 7, 1, 6)]
    loader = DataLoader(sequences, 2, collate_fn=pad)
    task = toys.task(train=loader, valid=loader, epochs=1)
    best = toys.search(lambda choose: Tagger(5, 5), task).best
    tokens = torch.cat(sequences)
    outputs = best.model().weight[tokens]
    loss, accuracy = functional.cross_entropy(outputs, tokens), (outputs.argmax(1) == tokens).double().mean()
    assert best.metrics == pytest.approx({"loss": loss.item(), "accuracy": accuracy.item()}, rel=1e-5)


class LetterCounter(nn.Linear):
    def forward(self, texts):
        return super().forward(torch.tensor([[float(text.count(letter)) for letter in "ab"] for text in texts]))


@pytest.mark.parametrize("form", [list, lambda examples: DataLoader(examples, 3)])
def test_strings_in_batches(form):
    data = form([("aab", 0), ("abb", 1), ("a", 0), ("bbb", 1), ("b", 1)])
    study = toys.search(lambda choose: LetterCounter(2, 2), toys.task(train=data, valid=data, epochs=20))
    assert study.best.metrics["accuracy"] == 1


@pytest.mark.parametrize("steps_per_epoch", [None, 4])
@pytest.mark.parametrize("own_generator", [False, True])
def test_a_plain_loader_of_tensors_keeps_its_order_without_being_read(own_generator, steps_per_epoch):
    def batches_seen(collate_fn):
        seen, generator = [], torch.Generator().manual_seed(3) if own_generator else None
        dataset = torch.utils.data.Subset(TensorDataset(torch.arange(30.0)[:, None], torch.zeros(30, 1)), range(3, 26))
        loader = DataLoader(dataset, 4, shuffle=True, generator=generator, collate_fn=collate_fn)

        def step(model, batch, choose):
            seen.append((type(batch), batch[0].flatten().tolist()))
            return model(batch[0]).sum(), None

        task = lanista.Task(train=loader, step=step, epochs=3, steps_per_epoch=steps_per_epoch)
        lanista.train(torch.nn.Linear(1, 1), task, fuse=False)
        return seen

    assert batches_seen(None) == batches_seen(lambda examples: torch.utils.data.default_collate(examples))
