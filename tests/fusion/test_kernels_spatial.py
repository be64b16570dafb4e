"""Convolution, pooling, attention and recurrence against plain PyTorch."""

import random

import pytest
import torch
from agreement import Net, assert_close, assert_model_agrees, assert_training_agrees
from torch import nn
from torch.nn import functional as F

import lanista
from lanista.graph import composites


def seeded(seed):
    torch.manual_seed(seed)
    return random.Random(seed)


@pytest.mark.parametrize("settings", [(3, 1, 1), ((1, 7), (1, 2), (0, 3)), ((5, 2), (2, 3), 4, 2)])
def test_convolution_of_few_channels(settings):
    seeded(0)
    assert_model_agrees(nn.Sequential(nn.Conv2d(2, 9, 1), nn.Conv2d(9, 6, *settings)), torch.randn(32, 2, 6, 7))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(90))
def test_convolution(seed):
    rng = seeded(seed)
    dimensions = rng.choice([1, 2, 2, 2, 3])
    kind = [nn.Conv1d, nn.Conv2d, nn.Conv3d][dimensions - 1]
    groups = [1, rng.randint(2, 3), rng.randint(2, 9)][seed % 3]
    inputs, outputs = (groups * (1 if seed % 3 == 2 else rng.choice([1, 3, 8, 17])) for _ in range(2))
    size, stride, dilation = (
        [rng.choice(options) for _ in range(dimensions)] for options in ([1, 2, 3, 5], [1, 1, 2, 3], [1, 1, 2])
    )
    padding = [rng.randint(0, 3) for _ in range(dimensions)] if max(stride) > 1 or seed % 2 else "same"
    mode = rng.choice(["zeros"] * 5 + ["replicate"])
    layer = kind(inputs, outputs, size, stride, padding, dilation, groups, rng.random() < 0.5, mode)
    layer.weight.requires_grad_(rng.random() < 0.7)
    extent = [(taps - 1) * gap + rng.randint(1, 5) for taps, gap in zip(size, dilation, strict=True)]
    assert_model_agrees(nn.Sequential(kind(2, inputs, 1), layer), torch.randn(rng.choice([1, 8, 19, 70]), 2, *extent))


POOLS = [
    nn.MaxPool2d(2), nn.MaxPool2d(3, 2, 1), nn.MaxPool2d((2, 3), 2, dilation=2, ceil_mode=True), nn.AvgPool2d(2),
    nn.AvgPool2d(3, 2, 1), nn.AvgPool2d(3, 2, 1, count_include_pad=False), nn.AvgPool2d(2, ceil_mode=True),
    nn.AvgPool2d(2, divisor_override=3), nn.AdaptiveAvgPool2d(1), nn.AdaptiveAvgPool2d((3, 4)),
    nn.AdaptiveMaxPool2d((2, 5)), nn.Sequential(nn.Flatten(2), nn.MaxPool1d(4), nn.AvgPool1d(3, 1, 1)),
    nn.Sequential(nn.Flatten(2), nn.AdaptiveAvgPool1d(5), nn.AdaptiveMaxPool1d(1)),
    Net(lambda net, x: x.mean((2, 3)) + x.sum((-1, -2), keepdim=True).flatten(1) + x.mean(1).mean((1, 2))[:, None]),
    Net(lambda net, x: x.max(1).values * x.min(1)[1] + x.clamp(-0.1, 0.1).amax(1) + x.amin((1, 2), True)[:, 0]),
    Net(lambda net, x: torch.cat([x, x.relu()], 1)[:, 1:, ::2] * x[:, :1, ::2].sigmoid()),
    Net(lambda net, x: x * x.mean((2, 3), keepdim=True) + net.b - net.b[0].T, b=nn.Parameter(torch.randn(3, 1, 1))),
    Net(lambda net, x: F.layer_norm(x.permute(0, 2, 3, 1), [3]).permute(0, 3, 1, 2) + F.dropout(x, 0.3, net.training)),
    nn.Sequential(nn.BatchNorm2d(3), nn.ReLU(inplace=True)), nn.Sequential(nn.BatchNorm2d(3), nn.Hardtanh(-0.5, 1)),
    Net(lambda net, x: (y := net.norm(x)).relu() + y, norm=nn.BatchNorm2d(3)), nn.PReLU(3), nn.Dropout2d(0.4),
    nn.MaxPool2d(7, 1, 3), nn.Sequential(nn.MaxPool2d(3, 1, 1), nn.MaxPool2d(5, 2, 2, ceil_mode=True)),
    Net(lambda net, x: F.max_pool2d(x - x.detach() + (x > 0).float(), (4, 5), (1, 2), 1, (2, 1))),
    Net(lambda net, x: F.max_pool3d(x[:, None], (3, 3, 4), (1, 2, 1), 1)),
    Net(lambda net, x: torch.cat([x.relu(), x, x.relu() * 2, x.detach().relu()], dim=1).tanh()),
]  # fmt: skip


@pytest.mark.parametrize("batch_size", [1, 3, 21])
@pytest.mark.parametrize("index", range(len(POOLS)))
def test_between_convolutions(index, batch_size):
    seeded(index)
    assert_model_agrees(nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), POOLS[index]), torch.randn(batch_size, 2, 7, 9))


def test_batch_norm_keeps_its_precision_far_from_zero():
    seeded(0)
    assert_model_agrees(nn.BatchNorm2d(2), torch.randn(40, 2, 9, 9) + 1000, tolerance=1e-3)


def test_batch_norm_keeps_its_precision_over_a_large_plain_background():
    seeded(0)
    images = torch.full((64, 1, 96, 96), 0.3)
    images[:, :, 40:56, 40:56] = torch.rand(64, 1, 16, 16)
    model = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1, bias=False), nn.BatchNorm2d(2, momentum=1))
    model[1].running_var.zero_()
    expected, data = model[0](images).double().var((0, 2, 3)), (images, torch.randn(64, 2, 96, 96))
    assert lanista.train(model, lanista.Task(train=data, loss=nn.MSELoss()), fuse="always", device="cpu").fused
    torch.testing.assert_close(model[1].running_var.double(), expected, rtol=1e-5, atol=0)


@pytest.mark.filterwarnings("ignore:dropout option")
@pytest.mark.parametrize("seed", range(24))
def test_recurrent(seed):
    rng = seeded(seed)
    first, size, batch_size = rng.random() < 0.6, rng.randint(1, 20), rng.choice([1, 2, 5, 33])
    kind = [nn.GRU, nn.LSTM][seed % 2]
    layer = kind(
        4, size, rng.randint(1, 2), rng.random() < 0.8, first, 0.3 * (seed % 3 == 0), bidirectional=rng.random() < 0.5
    )

    def forward(net, x):
        start = net.start(x[:, 0]).expand(layer.num_layers * (1 + layer.bidirectional), -1, -1)
        start = None if seed % 4 < 2 else start if kind is nn.GRU else (start, start)
        outputs, last = net.layer(net.before(x) if first else net.before(x).transpose(0, 1), start)
        last = last if kind is nn.GRU else torch.cat(last)
        outputs = outputs if first else outputs.transpose(0, 1)
        return torch.cat([outputs.flatten(1), last[-1], last.permute(1, 0, 2).flatten(1)], 1)

    model = Net(forward, before=nn.Linear(3, 4), start=nn.Linear(3, size), layer=layer)
    assert_model_agrees(model, torch.randn(batch_size, rng.choice([1, 2, 5]), 3))


def padding_of(x):
    return (x[:, :, 0] > 0.5) & (torch.arange(x.shape[1]) > 0)


def by_hand(net, x, h):
    scores = (h @ h.transpose(1, 2) / 3).masked_fill(net.mask[:5, :5] != 0, float("-inf"))
    return torch.bmm(scores.softmax(-1), h) + (net.queries @ h.mT).sum(1)[:, :, None]


def scaled(net, x, h):
    heads = h.view(len(h), 5, 2, 4).transpose(1, 2)
    masked = F.scaled_dot_product_attention(heads, heads, heads * 2, x[:, None, :, :1] > 0, scale=0.2)
    return masked + F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.3 * net.training, is_causal=True)


ATTENTION = {
    "by hand": by_hand,
    "scaled": scaled,
    "grouped": lambda net, x, h: F.scaled_dot_product_attention(
        h.unflatten(2, (4, 2)).transpose(1, 2), *h.unflatten(2, (4, 2)).transpose(1, 2).chunk(2, 1), enable_gqa=True
    ),
    "self": lambda net, x, h: net.heads(h, h, h, key_padding_mask=padding_of(x), need_weights=False)[0],
    "cross": lambda net, x, h: torch.cat(net.heads(h[:, :2], h, 2 * h, attn_mask=net.mask[:2]), -1),
    "encoder": lambda net, x, h: net.encoder(h, src_key_padding_mask=padding_of(x)),
    "causal encoder": lambda net, x, h: net.encoder(h, net.mask.to(h.dtype)),
    "decoder": lambda net, x, h: net.decoder(h, h[:, 1:], net.mask, tgt_is_causal=True),
}


@pytest.mark.parametrize("batch_size", [1, 5, 18])
@pytest.mark.parametrize("name", ATTENTION)
def test_attention(name, batch_size):
    seeded(0)
    block = nn.TransformerEncoderLayer(8, 2, 12, 0.2, batch_first=True)
    model = Net(
        lambda net, x: ATTENTION[name](net, x, net.before(x)),
        before=nn.Linear(3, 8),
        queries=nn.Parameter(torch.randn(2, 8)),
        heads=nn.MultiheadAttention(8, 4, 0.1, batch_first=True),
        encoder=nn.TransformerEncoder(block, 2, enable_nested_tensor=False),
        decoder=nn.TransformerDecoderLayer(8, 2, 12, 0.0, "gelu", batch_first=True, norm_first=True),
        mask=nn.Transformer.generate_square_subsequent_mask(5),
    )
    assert_model_agrees(model, torch.randn(batch_size, 5, 3))


@pytest.mark.parametrize("seed", range(10))
def test_causal_attention_of_any_shape(seed):
    rng = seeded(seed)
    queries, keys, heads, width = rng.randint(1, 21), rng.randint(1, 21), rng.randint(1, 3), rng.randint(1, 9)

    def forward(net, x):
        query, key, value = net.layer(x).unflatten(2, (heads, -1)).transpose(1, 2).split([width, width, 5], -1)
        sides = query[:, :, :queries], key[:, :, :keys], value[:, :, :keys]
        return F.scaled_dot_product_attention(*sides, dropout_p=0.2 * (seed % 2) * net.training, is_causal=True)

    model = Net(forward, layer=nn.Linear(3, heads * (2 * width + 5)))
    assert_model_agrees(model, torch.randn(rng.choice([1, 7, 19, 32]), 21, 3))


@pytest.mark.parametrize("seed", range(10))
def test_depthwise_convolution_of_any_shape(seed):
    rng = seeded(seed)
    channels, size = rng.randint(7, 27), (rng.randint(1, 5), rng.randint(1, 4))
    layer = nn.Conv2d(channels, channels, size, rng.randint(1, 3), rng.randint(0, 3), rng.randint(1, 2), channels)
    model = nn.Sequential(nn.Conv2d(2, channels, 1), layer)
    assert_model_agrees(model, torch.randn(rng.choice([1, 7, 19, 32]), 2, 9, 7))


@pytest.mark.parametrize("seed", range(20))
def test_attention_spelt_out_is_pytorchs(seed):
    rng = seeded(seed)
    query, memory = torch.randn(4, 3, 8), torch.randn(4, 3, 8)
    layer = nn.MultiheadAttention(8, 2, bias=rng.random() < 0.7)
    masks = [None, torch.ones(4, 4).triu(1) > 0, torch.randn(6, 4, 4) > 2]
    options = {
        "attn_mask": rng.choice(masks),
        "key_padding_mask": rng.choice([None, torch.eye(3, 4).roll(1, 1) > 0]),
        "need_weights": rng.random() < 0.5,
        "average_attn_weights": rng.random() < 0.5,
    }
    key = rng.choice([query, memory])
    weights = (
        layer.in_proj_weight,
        layer.in_proj_bias,
        None,
        None,
        False,
        0.0,
        layer.out_proj.weight,
        layer.out_proj.bias,
    )
    arguments = query, key, key, 8, 2, *weights
    pair = composites.multi_head(*arguments, **options), F.multi_head_attention_forward(*arguments, **options)
    torch.testing.assert_close(*pair)
    mask = rng.choice([None, torch.randn(3, 3) > 0.5, torch.randn(4, 1, 3)])
    options = {"attn_mask": mask, "is_causal": mask is None and seed % 2 == 0, "scale": rng.choice([None, 0.7])}
    pair = (
        call(query, key, memory, **options) for call in (composites.scaled_dot_product, F.scaled_dot_product_attention)
    )
    assert_close(*pair, "attention")


@pytest.mark.parametrize("seed", range(8))
def test_group_and_instance_norm(seed):
    rng = seeded(seed)
    groups, width, affine = rng.choice([1, 2, 3]), rng.choice([2, 3, 5]), rng.random() < 0.7
    sizes, channels = [(), (5,), (3, 4), (3, 4)][seed % 4], groups * width
    norm = (
        nn.InstanceNorm2d(channels, affine=affine) if seed % 4 == 3 else nn.GroupNorm(groups, channels, affine=affine)
    )
    for weight in norm.parameters():
        nn.init.normal_(weight)
    first = nn.Conv2d(channels, channels, 1) if len(sizes) == 2 else nn.PReLU(channels)
    assert_model_agrees(
        nn.Sequential(first, norm), torch.randn(rng.choice([1, 7, 35]), channels, *sizes), tolerance=1e-3
    )


@pytest.mark.parametrize(
    "equation",
    """btd,d->bt bt,btd->bd bihd,bjhd->bhij oc,bchw->bohw bij,jkl->bkil bi,bj->bji bi,bi->b
    bki,kio->bko bd,dj->bdj btki,oik->bokt bj,j->bj""".split(),
)
def test_einsum(equation):
    seeded(0)
    sizes = {"b": 19, "t": 19, "d": 5, "i": 3, "j": 4, "h": 2, "o": 3, "c": 4, "w": 3, "k": 2, "l": 3}
    shapes = [[sizes[letter] for letter in letters] for letters in equation.split("->")[0].split(",")]
    is_weight = ["b" not in letters for letters in equation.split("->")[0].split(",")]

    def forward(net, *inputs):
        given = iter(inputs)
        sides = (weight if flag else next(given) * weight for weight, flag in zip(net.weights, is_weight, strict=True))
        return torch.einsum(equation, *sides)

    weights = nn.ParameterList(torch.randn(shape[not flag :]) for shape, flag in zip(shapes, is_weight, strict=True))
    inputs = (torch.randn(shape) for shape, flag in zip(shapes, is_weight, strict=True) if not flag)
    assert_model_agrees(Net(forward, weights=weights), *inputs)


@pytest.mark.parametrize("reach", [1, 100, 1e6])
def test_sines_and_cosines(reach):
    seeded(0)
    model = Net(
        lambda net, x: net.layer(torch.cat([x.sin(), x.cos(), net.layer.bias.sin().cos() + 0 * x], 1)),
        layer=nn.Linear(120, 40),
    )
    assert_model_agrees(model, (2 * torch.rand(64, 40) - 1) * reach, tolerance=2e-6)


ISLANDS = {
    "erfc": lambda net, h, x: h.erfc(),
    "einsum": lambda net, h, x: torch.einsum("bij,cij->bij", h, x) / 9,
    "instance_norm": lambda net, h, x: net.instances(h),
    "sort": lambda net, h, x: h.sort(1).values + h.gather(1, x.argsort(1)),
    "mixes or reorders": lambda net, h, x: h.flip(0) + h.softmax(0) + h[0] + (h[:, 0] @ h[:, 1].T @ h[:, 2])[:, None],
    "not the first dimension": lambda net, h, x: h.transpose(0, 1).softmax(0).transpose(0, 1),
    "scatter": lambda net, h, x: torch.ones_like(h).scatter_add_(1, (x > 0).long(), h),
    "cumprod": lambda net, h, x: h * net.layer.bias.cumprod(0),
}


@pytest.mark.parametrize("name", ISLANDS)
def test_a_call_with_no_kernel_runs_alone_in_pytorch(name):
    def make():
        return Net(
            lambda net, x: net.layer(F.dropout(ISLANDS[name](net, net.layer(x), x), 0.1, net.training)),
            layer=nn.Linear(3, 3),
            instances=nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
        )

    seeded(0)
    batches = [(torch.randn(size, 4, 3), torch.randn(size, 4, 3)) for size in (18, 18, 18, 5)]
    result = assert_training_agrees(make, batches, "that call alone runs in PyTorch")
    assert result.fused and name in result.unfused_reason


def test_a_frozen_weight_that_is_edited_between_epochs_is_packed_again():
    class Fading(nn.Sequential):
        def train(self, mode=True):
            self[1].weight.data *= 0.8
            return super().train(mode)

    def make():
        return Fading(nn.Conv1d(8, 8, 1), nn.Conv1d(8, 8, 3, padding=1).requires_grad_(False))

    seeded(0)
    assert_training_agrees(make, [(torch.randn(4, 8, 5), torch.randn(4, 8, 5))] * 2)
