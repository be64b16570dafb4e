"""Comparing a fast path with plain PyTorch, as promised: one step's gradients, buffers and predictions."""

import copy

import torch
from torch import nn

import lanista


class Net(nn.Module):
    """`forward(self, *inputs)` over the given layers and parameters."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            if isinstance(part, nn.Module | nn.Parameter):
                setattr(self, name, part)
            else:
                self.register_buffer(name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def sgd(parameters, choose):
    return torch.optim.SGD(parameters, lr=0.05)


def projection(outputs, targets):
    """A loss whose gradient differs for every output."""
    return (outputs * targets).sum() / len(targets)


def assert_close(found, expected, name, scale=0.0, tolerance=2e-4):
    found, expected = (part.detach().cpu().double() for part in (found, expected))
    found, expected = (part.masked_fill(expected.isinf() & (found == expected), 0) for part in (found, expected))
    assert found.shape == expected.shape, name
    limit = tolerance * (expected.abs().max() + 0.02 * scale) + 1e-7
    assert (found - expected).abs().max() <= limit, f"{name}: {(found - expected).abs().max()} > {limit}"


def trained(model, batches, fuse, device="cpu", optimizer=sgd, **settings):
    """Train on `batches`. Returns the result, the optimizer, and the predictions for the same batches."""
    made, seen = [], []

    def keep_optimizer(parameters, choose):
        made.append(optimizer(parameters, choose))
        return made[-1]

    def keep_outputs(outputs, targets):
        seen.append(outputs)
        return 0.0

    task = lanista.Task(train=batches, valid=batches, optimizer=keep_optimizer, metrics=[keep_outputs], **settings)
    return lanista.train(model, task, fuse=fuse, device=device), made[-1], seen[-1]


def assert_step_agrees(model, batch, tolerance=2e-4, device="cpu", **settings):
    """One compiled step against PyTorch in float64. Momentum holds the gradient after a first step."""

    def momentum(parameters, choose):
        return torch.optim.SGD(parameters, lr=1e-4, momentum=0.9)

    settings = {"optimizer": momentum, **({} if "step" in settings else {"loss": projection}), **settings}
    plain = copy.deepcopy(model).double()
    result, optimizer, outputs = trained(model, [batch], "always", device, **settings)
    assert result.unfused_reason is None and result.fused, result.unfused_reason
    expected, plain_optimizer, plain_outputs = trained(plain, [batch], False, **settings)

    def gradients(of_model, of_optimizer):
        states = {name: of_optimizer.state.get(weight, {}) for name, weight in of_model.named_parameters()}
        return {name: state["momentum_buffer"] for name, state in states.items() if state}

    ours, theirs = gradients(model, optimizer), gradients(plain, plain_optimizer)
    assert ours.keys() == theirs.keys() and theirs
    largest = max(float(gradient.abs().max()) for gradient in theirs.values())
    for name in theirs:
        assert_close(ours[name], theirs[name], f"gradient of {name}", largest, tolerance)
    for (name, found), wanted in zip(model.named_buffers(), plain.buffers(), strict=True):
        assert_close(found, wanted, name, 1.0, tolerance)
    assert_close(outputs, plain_outputs, "predictions", 1.0, tolerance)
    for name in ("train_loss", "loss"):
        assert_close(
            torch.tensor(result.history[0][name]), torch.tensor(expected.history[0][name]), name, 50, tolerance
        )


def assert_model_agrees(model, *inputs, **settings):
    with torch.no_grad():
        shape = copy.deepcopy(model)(*(part.clone() for part in inputs)).shape
    assert_step_agrees(model, (*inputs, torch.randn(shape)), **settings)


def assert_training_agrees(make, batches, reason=None, device="cpu", tolerance=2e-4, **settings):
    """Several epochs of SGD, with and without the fast path. `reason` is expected in the explanation."""
    settings = {"epochs": 3, "loss": nn.functional.mse_loss, **settings}
    runs = []
    for fuse in ("always", False):
        torch.manual_seed(0)
        model = make()
        runs.append((model, *trained(model, batches, fuse, device, **settings)))
    (model, result, _, outputs), (plain, _, _, plain_outputs) = runs
    if reason is None:
        assert result.fused and result.unfused_reason is None, result.unfused_reason
    else:
        assert reason in (result.unfused_reason or ""), result.unfused_reason
    for (name, found), wanted in zip(model.state_dict().items(), plain.state_dict().values(), strict=True):
        assert_close(found, wanted, name, 1.0, tolerance)
    assert_close(outputs, plain_outputs, "predictions", 1.0, tolerance)
    return result
