import functools

import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.nn import functional

import lanista


def scores_of(outputs, targets, loss, names):
    task = lanista.Task(train=(outputs, targets), loss=loss, metrics=names, valid_batch_size=7)
    scores = lanista.evaluate(nn.Identity(), task, (outputs, targets))
    return {name: score for name, score in scores.items() if name != "loss"}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check_classification(scores, labels, predictions, probabilities, average):
    expected = {
        "accuracy": metrics.accuracy_score(labels, predictions),
        "f1": metrics.f1_score(labels, predictions, average=average),
        "auc": metrics.roc_auc_score(labels, probabilities, multi_class="ovr"),
    }
    assert scores == pytest.approx(expected, abs=1e-9)


NAMES = ["accuracy", "f1", "auc"]


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("one_hot", [False, True])
def test_classes(classes, one_hot):
    outputs, labels = torch.randn(99, classes), torch.randint(classes, (99,))
    scores = scores_of(outputs, functional.one_hot(labels) if one_hot else labels, functional.cross_entropy, NAMES)
    probabilities = outputs.double().softmax(1)
    extras = (probabilities[:, 1], "binary") if classes == 2 else (probabilities, "macro")
    check_classification(scores, labels, outputs.argmax(1), *extras)


@pytest.mark.parametrize("shape", [(99,), (99, 1)])
@pytest.mark.parametrize(("loss", "link"), [(nn.BCEWithLogitsLoss(), torch.clone), (nn.BCELoss(), torch.sigmoid)])
def test_one_score_with_ties(shape, loss, link):
    logits, labels = torch.randn(99).round(), torch.randint(2, (99,))
    check_classification(scores_of(link(logits).view(shape), labels, loss, NAMES), labels, logits > 0, logits, "binary")


def test_several_labels():
    logits, labels = torch.randn(99, 3), torch.randint(2, (99, 3))
    expected = {"auc": metrics.roc_auc_score(labels, logits), "accuracy": 1 - metrics.hamming_loss(labels, logits > 0)}
    assert scores_of(logits, labels, nn.BCEWithLogitsLoss(), ["auc", "accuracy"]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("loss", "ignored"),
    [
        (functional.cross_entropy, -100),
        (nn.CrossEntropyLoss(ignore_index=0), 0),
        (functools.partial(functional.cross_entropy, ignore_index=9), 9),
    ],
)
def test_ignored_labels_do_not_count(loss, ignored):
    outputs, labels = torch.randn(20, 4, 6), torch.randint(4, (20, 6))
    labels[:, 4:] = ignored
    kept = labels != ignored
    expected = metrics.accuracy_score(labels[kept], outputs.argmax(1)[kept])
    assert scores_of(outputs, labels, loss, "accuracy") == pytest.approx({"accuracy": expected})


@pytest.mark.parametrize(("shape", "target_shape"), [((50,), (50,)), ((50, 1), (50,)), ((50, 3), (50, 3))])
def test_regression(shape, target_shape):
    outputs, targets = torch.randn(shape), torch.randn(target_shape) * 2
    expected = {
        "mse": metrics.mean_squared_error(targets, outputs),
        "rmse": metrics.mean_squared_error(targets, outputs) ** 0.5,
        "mae": metrics.mean_absolute_error(targets, outputs),
        "r2": metrics.r2_score(targets, outputs),
    }
    assert scores_of(outputs, targets, functional.mse_loss, list(expected)) == pytest.approx(expected, rel=1e-5)


def test_a_function_gets_the_whole_set_at_once():
    def rows(outputs, targets):
        return len(outputs)

    outputs, targets = torch.randn(50), torch.randn(50)
    assert scores_of(outputs, targets, functional.mse_loss, [rows]) == {"rows": 50}
    named = {"median": metrics.median_absolute_error}
    expected = {"median": metrics.median_absolute_error(outputs, targets)}
    assert scores_of(outputs, targets, functional.mse_loss, named) == expected
