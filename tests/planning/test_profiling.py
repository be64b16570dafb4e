"""Profiles and plans of live models."""

import copy
from pathlib import Path

import pytest
import torch
import torchvision
import transformers
from torch import nn

import lanista
from lanista import graphs
from lanista.planning import Cluster, NoFit, Profile, measure_cluster, solve


def task_for(inputs, classes=4, **settings):
    data = inputs, torch.randint(classes, inputs.shape[:1])
    return lanista.Task(train=data, loss=nn.functional.cross_entropy, batch_size=len(inputs), **settings)


def mlp(width=256, depth=8, norm=nn.Identity):
    blocks = (layer for _ in range(depth) for layer in (nn.Linear(width, width), norm(width), nn.ReLU(inplace=True)))
    return nn.Sequential(*blocks, nn.Linear(width, 4))


def really_saved(model, loss):
    weights, found = {one.untyped_storage().data_ptr() for one in model.state_dict().values()}, {}

    def note(tensor):
        found[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss()
    return sum(storage.nbytes() for address, storage in found.items() if address not in weights)


def test_a_resnet_is_profiled_as_autograd_runs_it_and_is_left_alone():
    model, task = torchvision.models.resnet18(num_classes=4).eval(), task_for(torch.randn(8, 3, 64, 64))
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    profile = lanista.profile(model, task)
    assert torch.equal(state, torch.get_rng_state()) and not model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in model.parameters())
    x, y = task.train
    assert profile.total("kept") == really_saved(model.train(), lambda: task.loss(model(x), y))
    assert profile.total("weights") == sum(tensor.nbytes for tensor in before.values())
    assert profile.total("state") == pytest.approx(2 * profile.total("trained"), 1e-4)
    assert profile.named["layer2.0/add"].inputs == ("layer2.0.bn2/batch_norm", "layer2.0.downsample.1/batch_norm")
    assert profile.named["layer1.0.conv1/conv2d"].output == 8 * 64 * 16 * 16 * 4
    assert 0 < profile.total("weight_backward") < profile.total("backward")
    estimate = lanista.profile(model, task, meta=True)
    assert [(n.name, n.inputs, n.output) for n in estimate.nodes] == [
        (n.name, n.inputs, n.output) for n in profile.nodes
    ]
    assert estimate.total("kept") == pytest.approx(profile.total("kept"), 0.01)
    profile.save("profile.json")
    assert Profile.load("profile.json") == profile


def test_gpt2_ties_its_embedding_and_its_memory_is_predicted():
    config = transformers.GPT2Config(
        n_layer=4, n_head=2, n_embd=64, vocab_size=100, use_cache=False, bos_token_id=0, eos_token_id=0
    )
    model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(100, (16, 64))
    example = {"input_ids": tokens, "labels": tokens.clone()}
    profile = lanista.profile(model, example)
    assert any(tie.nodes == ("transformer.wte/embedding", "lm_head/linear") for tie in profile.ties)
    assert profile.total("trained") == sum(weight.nbytes for weight in model.parameters())
    plan = solve(profile, Cluster.uniform(1, "1GB"), microbatches=1, time_limit=0.2)
    assert 1 <= plan.usage[0].memory / graphs.training_memory(model, example).peak < 1.15


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm, self.head = nn.Embedding(9, 8).requires_grad_(False), nn.LSTM(8, 8), nn.LazyLinear(4)

    def forward(self, tokens):
        states = self.lstm(self.embedding(tokens).transpose(0, 1))[0]
        return self.head(states[-1] if states.sum() > -1e9 else states[0])


def test_frozen_lazy_recurrent_and_branching_layers():
    task = task_for(torch.randint(9, (6, 5)), optimizer=lambda weights, choose: torch.optim.SGD(weights, 0.1))
    profile = lanista.profile(Recurrent(), task, batch_size=3)
    embedding = profile.named["embedding/embedding"]
    assert (embedding.trained, embedding.backward, embedding.output) == (0, 0, 3 * 5 * 8 * 4)
    assert profile.total("state") == 0 and profile.named["lstm/lstm"].backward > 0
    with pytest.raises(lanista.UsageError, match="meta device"):
        lanista.profile(Recurrent(), task, meta=True)


def test_a_model_too_large_to_run_is_estimated_from_flops():
    with torch.device("meta"):
        model = mlp(width=2**16, depth=16)
    profile = lanista.profile(model, torch.zeros(1024, 2**16, device="meta"), flops=1e14)
    layer = profile.named["3/linear"]
    assert layer.forward == pytest.approx(2 * 1024 * 2**32 / 1e11, 0.15)
    assert layer.backward == pytest.approx(2 * layer.forward) and "estimates" in profile.notes[0]
    plan = solve(profile, Cluster.uniform(16, "96GB", "100GB/s"), time_limit=0.5)
    assert len({stage.devices for stage in plan.stages}) == 16


def test_a_model_whose_weights_just_fit_spreads_out_or_states_the_shortfall():
    model, task = mlp(), task_for(torch.randn(64, 256))
    memory = 4.02 * sum(weight.nbytes for weight in model.parameters())  # with gradients and AdamW's state
    with pytest.raises(NoFit, match=r"short.*2 devices"):
        lanista.plan(model, task, Cluster.uniform(1, memory), time_limit=0.2)
    Cluster.uniform(2, memory, "10GB/s").save("cluster.toml")
    plan = lanista.plan(model, task, "cluster.toml", time_limit=0.5)
    assert not plan.stale_weights and plan.batches * plan.batch_size == 64
    assert (
        all(0 < usage.memory <= memory for usage in plan.usage) and sum(usage.memory for usage in plan.usage) > memory
    )


def test_batch_norm_keeps_its_batch_and_weights_stay_fresh_unless_asked():
    model, task, cluster = mlp(norm=nn.BatchNorm1d), task_for(torch.randn(32, 256)), Cluster.uniform(2, "1GB", 1e10)
    plan = lanista.plan(model, task, cluster, time_limit=0.2)
    assert (plan.batches, plan.batch_size) == (1, 32) and "pass microbatches" in plan.notes[0]
    assert lanista.plan(model, task, cluster, microbatches=4, time_limit=0.2).batch_size == 8
    assert lanista.plan(model, task, cluster, schedule="periodic", time_limit=0.2).stale_weights


def test_a_cluster_may_be_a_path_object_and_bad_arguments_are_named():
    model, task, cluster = mlp(8, 1), task_for(torch.randn(4, 8)), Cluster.uniform(2, "1GB", 1e10)
    cluster.save("cluster.toml")
    assert lanista.plan(model, task, Path("cluster.toml"), microbatches=1, time_limit=0.1).cluster == cluster
    with pytest.raises(lanista.UsageError, match="cluster must be"):
        lanista.plan(model, task, 4)
    with pytest.raises(lanista.UsageError, match="batch_size must be"):
        lanista.profile(model, task, batch_size=0)


def test_links_are_measured():
    cluster = measure_cluster(3)
    assert len(cluster.devices) == 3 and 1e7 < cluster.link.bandwidth < 1e12 and 0 < cluster.link.latency < 100
    cluster.save("here.toml")
    assert Cluster.load("here.toml") == cluster
