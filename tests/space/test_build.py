import copy

import pytest
import torch
import toys
from torch import nn

import lanista
from lanista.space.build import build


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("own_step", [False, True])
def test_a_closed_over_module_is_left_untouched(frozen, own_step):
    stem = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).requires_grad_(not frozen).eval()
    original = copy.deepcopy(stem)

    def space(choose):
        choose("twin", [0, 1, 2])
        return nn.Sequential(stem, nn.Linear(4, 3))

    def step(model, batch, choose):
        outputs = model(batch[0])
        return nn.functional.cross_entropy(outputs, batch[1]), outputs

    study = toys.search(space, toys.task(step=step if own_step else None))
    trained = study.best.model()[0]
    toys.assert_same_weights(stem, original)
    assert not stem.training and stem[0].weight.grad is None
    assert study.trials[0].history == study.trials[1].history == study.trials[2].history
    assert torch.equal(trained[0].weight, original[0].weight) == frozen
    assert trained[1].num_batches_tracked == 6


@pytest.mark.parametrize("wrap", [lambda weight: weight, lambda weight: torch.from_numpy(weight.numpy())])
def test_borrowed_memory_is_left_untouched(wrap):
    weight = torch.ones(3, 4)

    def space(choose):
        layer = nn.Linear(4, 3)
        layer.weight = nn.Parameter(wrap(weight))
        return layer

    assert not torch.equal(toys.search(space).best.model().weight, torch.ones(3, 4))
    assert torch.equal(weight, torch.ones(3, 4))


def test_a_hook_may_refer_to_a_layer_of_its_own_model():
    def space(choose):
        model = nn.Sequential(nn.Linear(4, 3))
        model.gain = nn.Parameter(torch.ones(3))
        model.register_forward_hook(lambda module, inputs, outputs: outputs * model.gain)
        return model

    study = toys.search(space)
    assert (study.best.model().gain != 1).all()
    assert lanista.evaluate(study.best.model(), toys.task()) == study.best.metrics


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_functions_in_a_copied_model_use_the_copys_layers():
    backbone = nn.Linear(3, 3)

    class Model(nn.Module):
        def __init__(self, given):
            super().__init__()
            self.backbone, self.hidden = given, nn.utils.weight_norm(nn.Linear(3, 3))
            self.last = last = nn.Linear(3, 3)
            self.steps = [lambda x: given(x), lambda x: x + self.hidden(x), lambda x, layer=last: layer(x)]

        def forward(self, x):
            for step in self.steps:
                x = step(x)
            return x

    model = build(lambda choose: Model(backbone), {}, seed=0)
    model(torch.ones(2, 3)).sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())
    assert backbone.weight.grad is None
