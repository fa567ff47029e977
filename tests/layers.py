"""torch.nn's common layers and some transformers models, each with inputs of any batch size and length."""

import torch
import transformers
from torch import nn
from torch.nn import functional

WIDTH = 8


class Call(nn.Module):
    """`function(layer, x, mask)`. The mask is True at padding."""

    def __init__(self, layer, function=None):
        super().__init__()
        self.layer = layer
        self.function = function or (lambda layer, x, _: layer(x))

    def forward(self, x, mask=None):
        return self.function(self.layer, x, mask)


def padding(batch, length):
    kept = (length - 2 * torch.arange(batch)).clamp(min=1)
    return torch.arange(length) >= kept[:, None]


def rows(batch, length):
    return {"x": torch.randn(batch, length, WIDTH)}


def padded_rows(batch, length):
    return rows(batch, length) | {"mask": padding(batch, length)}


def ids(batch, length):
    return {"x": torch.randint(20, (batch, length))}


def padded_ids(batch, length):
    return ids(batch, length) | {"mask": padding(batch, length)}


def bags(batch, length):
    """In place of a mask, where each bag starts. The first is empty."""
    return {"x": torch.randint(20, (batch * length,)), "mask": (torch.arange(-1, batch) * length).clamp(min=0)}


def left_padded_ids(batch, length):
    return ids(batch, length) | {"mask": padding(batch, length).flip(1)}


def signal(batch, length):
    return {"x": torch.randn(batch, 4, length + 3)}


def image(batch, length):
    return {"x": torch.randn(batch, 4, length + 3, 2 * length + 2)}


def volume(batch, length):
    return {"x": torch.randn(batch, 4, length + 3, length + 4, length + 5)}


def causal(x):
    return torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)


def subsequent(x):
    return nn.Transformer.generate_square_subsequent_mask(x.shape[1])


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(WIDTH, 2, 16, **{"batch_first": True} | options)


def decoder_layer():
    return nn.TransformerDecoderLayer(WIDTH, 2, 16, batch_first=True)


def attention(**options):
    return nn.MultiheadAttention(WIDTH, 2, batch_first=True, **options)


def with_padding(layer, x, mask):
    return layer(x, src_key_padding_mask=mask)


def decoding(layer, x, mask):
    return layer(x, x.flip(2), tgt_mask=causal(x), tgt_key_padding_mask=mask, memory_key_padding_mask=mask)


def attending(layer, x, mask):
    """With queries that see no key, a finite mask that hides every key, shared key heads, and no head axis."""
    attend = functional.scaled_dot_product_attention
    query, key = layer(x).unflatten(2, (4, 2)).transpose(1, 2), x.unflatten(2, (4, 2)).transpose(1, 2)
    hidden = mask[:, None, None] | mask[:, None, :, None]
    biases = [torch.where(hidden, least, 0.0) for least in (-torch.inf, torch.finfo(torch.float32).min)]
    return [
        *(attend(query, key, key, each) for each in (~hidden, *biases)),
        attend(query, key[:, :2], key[:, 2:], ~mask[:, None, None], scale=2, enable_gqa=True),
        attend(layer(x), x, x, is_causal=True),
    ]


def packed(layer, x, mask):
    sequences = nn.utils.rnn.pack_padded_sequence(x, (~mask).sum(1), batch_first=True, enforce_sorted=False)
    return layer(sequences)[1][0]


def from_transformers(kind, **options):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, vocab_size=20, pad_token_id=0, **options)
    return Call(
        transformers.AutoModel.from_config(config),
        lambda model, x, mask: model(x, attention_mask=~mask, use_cache=False).last_hidden_state,
    )


# Each is how to make the module, and how to draw its inputs.
LAYERS = {
    "linear": (lambda: nn.Linear(WIDTH, 3), rows),
    "bilinear": (lambda: Call(nn.Bilinear(WIDTH, WIDTH, 3), lambda layer, x, _: layer(x, x.cos())), rows),
    "embedding": (lambda: nn.Embedding(20, WIDTH, padding_idx=0), ids),
    "embedding-max-norm": (lambda: nn.Embedding(20, WIDTH, max_norm=1), ids),
    "bag-max": (lambda: nn.EmbeddingBag(20, WIDTH, mode="max"), ids),
    "bag-padding": (lambda: nn.EmbeddingBag(20, WIDTH, padding_idx=3), ids),
    "bag-weighted": (
        lambda: Call(nn.EmbeddingBag(20, WIDTH, mode="sum"), lambda layer, x, _: layer(x, per_sample_weights=x / 9)),
        ids,
    ),
    "bag-offsets": (lambda: Call(nn.EmbeddingBag(20, WIDTH, mode="sum"), lambda f, x, offsets: f(x, offsets)), bags),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, stride=2, padding=1, groups=2), signal),
    "conv2d": (lambda: nn.Sequential(nn.Conv2d(4, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2)), image),
    "conv2d-circular": (lambda: nn.Conv2d(4, 6, 3, padding=1, padding_mode="circular"), image),
    "conv3d": (lambda: nn.Conv3d(4, 2, 3), volume),
    "conv-transpose2d": (lambda: nn.ConvTranspose2d(4, 6, 4, stride=2, padding=1), image),
    "max-pool1d": (lambda: nn.MaxPool1d(3, 2, ceil_mode=True), signal),
    "max-pool-indices": (lambda: nn.MaxPool2d(2, return_indices=True), image),
    "avg-pool2d": (lambda: nn.AvgPool2d(3, 2, padding=1, ceil_mode=True), image),
    "lp-pool": (lambda: nn.LPPool1d(2, 2), signal),
    "global-avg-pool": (lambda: nn.AdaptiveAvgPool2d(1), image),
    "global-max-pool": (lambda: nn.AdaptiveMaxPool1d(1), signal),
    "adaptive-avg-pool": (lambda: nn.AdaptiveAvgPool2d(2), image),
    "adaptive-max-pool": (lambda: nn.AdaptiveMaxPool1d(2), signal),
    "batch-norm-no-statistics": (lambda: nn.BatchNorm1d(4, track_running_stats=False), signal),
    "instance-norm": (lambda: nn.InstanceNorm2d(4, affine=True), image),
    "group-norm": (lambda: nn.GroupNorm(2, 4), image),
    "layer-norm": (lambda: nn.LayerNorm(WIDTH), rows),
    "rms-norm": (lambda: nn.RMSNorm(WIDTH), rows),
    "response-norm": (lambda: nn.LocalResponseNorm(2), image),
    "weight-norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 6, 3)), signal),
    "weight-norm-hook": (lambda: nn.utils.weight_norm(nn.Conv1d(4, 6, 3)), signal),
    "activations": (
        lambda: Call(
            nn.ModuleList(
                [
                    *(nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(), nn.PReLU(), nn.ELU(), nn.SELU(), nn.CELU()),
                    *(nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.GLU(), nn.Tanh(), nn.Sigmoid()),
                    *(nn.Hardtanh(), nn.Hardswish(), nn.Hardsigmoid(), nn.Hardshrink(), nn.Softshrink()),
                    *(nn.Softplus(2), nn.Softsign(), nn.Tanhshrink(), nn.LogSigmoid(), nn.Threshold(0.1, 2)),
                    *(nn.Softmax(1), nn.Softmin(2), nn.LogSoftmax(2)),
                ]
            ),
            lambda layers, x, _: [layer(3 * x) for layer in layers],
        ),
        rows,
    ),
    "rrelu": (lambda: nn.RReLU(), rows),
    "distances": (
        lambda: Call(nn.CosineSimilarity(2), lambda f, x, _: (f(x, x.cos()), functional.pairwise_distance(x, x.cos()))),
        rows,
    ),
    "upsample-fraction": (lambda: nn.Upsample(scale_factor=1.5, mode="bilinear"), image),
    "upsample-bicubic": (lambda: nn.Upsample(size=(7, 9), mode="bicubic", align_corners=True), image),
    "upsample-area": (lambda: nn.Upsample(size=3, mode="area"), image),
    "pixel-shuffle": (lambda: nn.PixelShuffle(2), image),
    "unfold": (lambda: nn.Unfold(2, stride=2), image),
    "padding": (
        lambda: nn.Sequential(
            nn.ReflectionPad2d(2), nn.ReplicationPad2d(1), nn.ConstantPad2d((1, 0, 2, 0), 3), nn.CircularPad2d(1)
        ),
        image,
    ),
    "attention": (lambda: Call(attention(), lambda layer, x, mask: layer(x, x, x, mask)), padded_rows),
    "attention-causal": (
        lambda: Call(attention(), lambda f, x, _: f(x, x, x, attn_mask=causal(x), is_causal=True, need_weights=False)),
        rows,
    ),
    "attention-function": (lambda: Call(nn.Linear(WIDTH, WIDTH), attending), padded_rows),
    "encoder-layer": (lambda: Call(encoder_layer(), with_padding), padded_rows),
    "encoder-layer-length-first": (
        lambda: Call(
            encoder_layer(batch_first=False, norm_first=True, activation="gelu"),
            lambda layer, x, mask: with_padding(layer, x.transpose(0, 1), mask),
        ),
        padded_rows,
    ),
    "encoder": (lambda: Call(nn.TransformerEncoder(encoder_layer(), 1), with_padding), padded_rows),
    "encoder-causal": (
        lambda: Call(nn.TransformerEncoder(encoder_layer(), 1), lambda layer, x, mask: layer(x, causal(x), mask)),
        padded_rows,
    ),
    "decoder-layer": (lambda: Call(decoder_layer(), decoding), padded_rows),
    "transformer": (
        lambda: Call(
            nn.Transformer(WIDTH, 2, 1, 1, 16, batch_first=True),
            lambda layer, x, mask: layer(
                x, x.cos(), tgt_mask=subsequent(x), src_key_padding_mask=mask, memory_key_padding_mask=mask
            ),
        ),
        padded_rows,
    ),
    "lstm": (lambda: nn.LSTM(WIDTH, 6, 2, batch_first=True, bidirectional=True), rows),
    "lstm-length-first": (lambda: nn.LSTM(WIDTH, 6, bias=False), rows),
    "lstm-projected": (lambda: nn.LSTM(WIDTH, 6, proj_size=3, batch_first=True), rows),
    "lstm-packed": (lambda: Call(nn.LSTM(WIDTH, 6), packed), padded_rows),
    "gru": (lambda: nn.GRU(WIDTH, 6, 2, batch_first=True, bidirectional=True), rows),
    "gru-with-state": (lambda: Call(nn.GRU(WIDTH, WIDTH), lambda layer, x, _: layer(x, x[:1].cos())), rows),
    "rnn": (lambda: nn.RNN(WIDTH, 6, 2, batch_first=True, bidirectional=True), rows),
    "rnn-relu-unbatched": (lambda: Call(nn.RNN(WIDTH, 6, nonlinearity="relu"), lambda f, x, _: f(x[0])), rows),
    "cells": (
        lambda: Call(
            nn.ModuleList([nn.LSTMCell(WIDTH, 6), nn.GRUCell(WIDTH, 6), nn.RNNCell(WIDTH, 6)]),
            lambda cells, x, _: [cell(x[:, 0]) for cell in cells],
        ),
        rows,
    ),
    "llama": (lambda: from_transformers("llama"), padded_ids),
    "mistral": (lambda: from_transformers("mistral", num_key_value_heads=1, sliding_window=7), left_padded_ids),
    "gpt_neox": (lambda: from_transformers("gpt_neox"), padded_ids),
    "modernbert": (lambda: from_transformers("modernbert"), padded_ids),
}


def make(name):
    """With weights that are large enough to show a fault in a mask, and no bias or statistic at its default."""
    torch.manual_seed(0)
    module = LAYERS[name][0]()
    module = module if isinstance(module, Call) else Call(module)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.normal_(0, 0.3)
        for key, buffer in module.named_buffers():
            if "running" in key:
                buffer.uniform_(0.5, 1.5)
    return module.eval()
