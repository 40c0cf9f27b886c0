"""Windows, excerpts and pieces in the forms that are easily made quadratic."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

from cliffs_cases.case import Case, distinct, floats, integers, like_numpy
from cliffs_cases.loops import each_step
from cliffs_cases.networks import channels_first, images
from gingham import ops


def in_torch(name, inputs, ours, theirs, **options) -> Case:
    return Case(name, inputs, ours, None, theirs, **options)


def convolution(name, shape, window, filters, groups=1, stride=1, dilation=1) -> Case:
    conv = getattr(F, f"conv{len(window)}d")

    def theirs(x, w):
        return conv(x, w.movedim((-1, -2), (0, 1)), None, stride, 0, dilation, groups)

    return in_torch(
        name,
        lambda s: [floats(*shape(s)), floats(*window, shape(s)[-1] // groups, filters)],
        lambda x, w: ops.nn.conv(x, w, stride, dilation_rate=dilation),
        channels_first(theirs),
    )


def transposed(name, shape, window, filters, stride, dilation=1) -> Case:
    conv = getattr(F, f"conv_transpose{len(window)}d")

    def theirs(x, w):
        return conv(x, w.movedim((-1, -2), (0, 1)), stride=stride, dilation=dilation)

    return in_torch(
        name,
        lambda s: [floats(*shape(s)), floats(*window, filters, shape(s)[-1])],
        lambda x, w: ops.nn.conv_transpose(x, w, stride, dilation_rate=dilation),
        channels_first(theirs),
    )


def resized(name, shape, size, ours="bilinear", theirs="bilinear", antialias=False) -> Case:
    return in_torch(
        name,
        lambda s: [floats(*shape(s))],
        lambda x: ops.image.resize(x, size(*x.shape[1:3]), ours, antialias),
        channels_first(
            lambda x: F.interpolate(x, size(*x.shape[2:]), mode=theirs, antialias=antialias)
        ),
    )


def padded(ours: str, theirs: str) -> Case:
    return like_numpy(
        f"{ours} padding of images",
        lambda s: [floats(2 * s, 16, 64, 64)],
        lambda np, x: np.pad(x, ((0, 0), (0, 0), (3, 3), (3, 3)), ours),
        lambda x: F.pad(x, (3, 3, 3, 3), theirs),
    )


def ctc_in_torch(x, labels):
    lengths = [(n,) * len(x) for n in (x.shape[1], labels.shape[1])]
    return F.ctc_loss(x.log_softmax(2).transpose(0, 1), labels, *lengths, reduction="none")


def ctc(x, labels):
    lengths = [ops.full((len(x),), y.shape[1]) for y in (labels, x)]
    return ops.nn.ctc_loss(labels, x, *lengths)


def decode(library, np, update):
    """Attention over a cache that gains a position at each step, and is read near that place."""

    def run(x):
        def step(i, state):
            cache = update(state[0], (0, i, 0), np.tanh(x[:, i] + state[1])[:, None])
            return cache, cache[:, i // 2]

        return each_step(library, np, x.shape[1], step, (np.zeros(x.shape), x[:, 0]))[1]

    return run


def draws(name, inputs, ours, theirs) -> Case:
    def seeded(s):
        return [np.int32([1, 2]), *inputs(s)]

    options = {"has_gradient": False, "is_random": True}
    return in_torch(name, seeded, ours, lambda _, *xs: theirs(*xs), **options)


FAMILIES = {
    "more convolutions": [
        convolution("dilation 64", lambda s: (2, 1000 * s + 128, 32), (3,), 32, dilation=64),
        convolution("8 groups", lambda s: (2 * s, 28, 28, 64), (3, 3), 64, groups=8),
        convolution("3-D", lambda s: (s, 16, 16, 16, 8), (3, 3, 3), 16),
        convolution("7 x 7 by 2 of a photo", lambda s: (s, 112, 112, 3), (7, 7), 32, stride=2),
        convolution("11 x 11 by 4", lambda s: (s, 127, 127, 3), (11, 11), 48, stride=4),
        convolution("400 by 160 of sound", lambda s: (2, 16_000 * s, 1), (400,), 64, stride=160),
        convolution("by 20, dilation 3", lambda s: (2, 4000 * s, 8), (24,), 32, 1, 20, 3),
        transposed("transposed, 4 x 4 by 2", lambda s: (2 * s, 16, 16, 64), (4, 4), 32, 2),
        transposed("transposed, 64 x 64 by 32", lambda s: (s, 6, 6, 8), (64, 64), 8, 32),
        transposed("transposed, 1024 by 256", lambda s: (1, 60 * s, 64), (1024,), 1, 256),
    ],
    "pooling": [
        in_torch(
            "average, 7 x 7 by 3",
            images,
            lambda x: ops.nn.average_pool(x, 7, 3),
            channels_first(lambda x: F.avg_pool2d(x, 7, 3)),
        ),
        in_torch(
            "maximum, 100 by 40",
            lambda s: [distinct(2, 4000 * s, 16)],
            lambda x: ops.nn.max_pool(x, 100, 40),
            channels_first(lambda x: F.max_pool1d(x, 100, 40)),
        ),
        in_torch(
            "adaptive, to two thirds",
            lambda s: [floats(4, 500 * s + 1, 32)],
            lambda x: ops.nn.adaptive_average_pool(x, 2 * x.shape[1] // 3),
            channels_first(lambda x: F.adaptive_avg_pool1d(x, 2 * x.shape[2] // 3)),
        ),
        in_torch(
            "unfold",
            lambda s: [floats(s, 16, 48, 48)],
            lambda x: ops.nn.unfold(x, 5, stride=2),
            lambda x: F.unfold(x, 5, stride=2),
        ),
    ],
    "resizing": [
        resized("to coprime sizes", lambda s: (1, 200 * s, 200, 3), lambda h, w: (h + 37, 257)),
        resized(
            "smaller, with antialiasing",
            lambda s: (1, 333 * s, 500, 3),
            lambda h, w: (h // 2 + 1, 224),
            antialias=True,
        ),
        resized("features, doubled", lambda s: (s, 32, 32, 64), lambda h, w: (2 * h, 2 * w)),
        resized(
            "nearest",
            lambda s: (s, 100, 100, 8),
            lambda h, w: (151, 173),
            "nearest",
            "nearest-exact",
        ),
    ],
    "pieces": [
        padded("reflect", "reflect"),
        padded("edge", "replicate"),
        padded("wrap", "circular"),
        like_numpy(
            "tile and repeat",
            lambda s: [floats(100 * s, 100)],
            lambda np, x: np.repeat(np.tile(x, (2, 3)), 3, 1),
            lambda x: x.tile(2, 3).repeat_interleave(3, 1),
        ),
        like_numpy(
            "unstack, and stack again",
            lambda s: [floats(16, 20 * s, 256)],
            lambda np, x: np.stack([np.tanh(y) for y in np.unstack(x, axis=1)][::-1]),
            lambda x: torch.stack([y.tanh() for y in x.unbind(1)][::-1]),
        ),
        like_numpy(
            "split, and concatenate again",
            lambda s: [floats(256, 80 * s)],
            lambda np, x: np.concatenate(np.split(x, x.shape[1] // 8, 1)[::-1], 1),
            lambda x: torch.cat(x.split(8, 1)[::-1], 1),
        ),
        like_numpy(
            "masked triangle",
            lambda s: [floats(4 * s, 200, 200)],
            lambda np, x: np.where(x > 0, np.tril(x), -1),
            lambda x: torch.where(x > 0, x.tril(), -1),
        ),
    ],
    "indexing": [
        like_numpy(
            "x[:, columns]",
            lambda s: [floats(256, 2000 * s), integers(2000, 8)],
            lambda np, x, i: x[:, i],
            lambda x, i: x[:, i],
        ),
        like_numpy(
            "x[rows, :8]",
            lambda s: [floats(1000, 200 * s), integers(1000, 4000)],
            lambda np, x, i: x[i, :8],
            lambda x, i: x[i, :8],
        ),
        like_numpy(
            "a permutation of the columns",
            lambda s: [floats(256 * s, 512), integers(512, 512)],
            lambda np, x, i: x[:, i],
            lambda x, i: x[:, i],
        ),
        Case(
            "a cache along an inner axis",
            lambda s: [floats(8, 100 * s, 64)],
            decode(ops, ops, ops.slice_update),
            decode(jax.lax, jnp, lambda x, at, new: jax.lax.dynamic_update_slice(x, new, at)),
            None,
        ),
        Case(
            "segment_max",
            lambda s: [distinct(20_000 * s, 16), integers(500, 20_000 * s)],
            lambda x, i: ops.segment_max(x, i, 500),
            lambda x, i: jax.ops.segment_max(x, i, 500),
            None,
        ),
        Case(
            "messages along a graph's edges",
            lambda s: [floats(1000 * s, 128), *integers(1000 * s, 2, 5000 * s)],
            lambda x, a, b: ops.segment_sum(x[a], b, len(x)),
            lambda x, a, b: jax.ops.segment_sum(x[a], b, len(x)),
            lambda x, a, b: torch.zeros_like(x).index_add(0, b, x[a]),
        ),
    ],
    "labels": [
        in_torch(
            "multi_hot",
            lambda s: [integers(2000, 64, 50 * s)],
            lambda i: ops.nn.multi_hot(i, 40 * i.shape[1]),
            lambda i: torch.zeros(64, 40 * i.shape[1]).scatter_(1, i, 1),
            has_gradient=False,
        ),
        in_torch(
            "cross-entropy of pixels",
            lambda s: [floats(s, 96, 96, 21), integers(21, s, 96, 96)],
            lambda x, y: ops.nn.sparse_categorical_crossentropy(y, x, from_logits=True),
            lambda x, y: F.cross_entropy(x.movedim(-1, 1), y, reduction="none"),
        ),
        in_torch(
            "CTC loss",
            lambda s: [floats(8, 100 * s, 40), 1 + integers(39, 8, 30)],
            ctc,
            ctc_in_torch,
            tolerance=2e-2,  # over 1,000 steps, PyTorch's gradient is 8e-3 from its own in float64
        ),
    ],
    "odd reductions": [
        like_numpy(
            "mean of each of 3 channels",
            lambda s: [floats(4 * s, 128, 128, 3)],
            lambda np, x: np.mean(x, (0, 1, 2)),
            lambda x: x.mean((0, 1, 2)),
        ),
        like_numpy(
            "sum of the outer axes",
            lambda s: [floats(40 * s, 500, 7)],
            lambda np, x: np.sum(x, (0, 2)),
            lambda x: x.sum((0, 2)),
        ),
        like_numpy(
            "argmax of a middle axis",
            lambda s: [distinct(10 * s, 3000, 5)],
            lambda np, x: np.argmax(x, 1),
            lambda x: x.argmax(1),
            has_gradient=False,
        ),
        like_numpy(
            "product of rows",
            lambda s: [1 + floats(256 * s, 512) / 100],
            lambda np, x: np.prod(x, 1),
            lambda x: x.prod(1),
        ),
    ],
    "more draws": [
        draws(
            "many from a categorical",
            lambda s: [floats(4, 1000 * s)],
            lambda seed, x: ops.random.categorical(seed, x, x.shape[1]),
            lambda x: x.softmax(1).multinomial(x.shape[1], replacement=True),
        ),
        draws(
            "a word from a categorical",
            lambda s: [floats(4, 5000 * s)],
            lambda seed, x: ops.random.categorical(seed, x, 1),
            lambda x: x.softmax(1).multinomial(1),
        ),
        draws(
            "gamma",
            lambda s: [abs(floats(20_000 * s)) + 0.1],
            lambda seed, x: ops.random.gamma(seed, x.shape, x),
            lambda x: torch.distributions.Gamma(x, 1).sample(),
        ),
        draws(
            "binomial",
            lambda s: [np.full(5000 * s, 0.3, "f4")],
            lambda seed, x: ops.random.binomial(seed, x.shape, 100, x),
            lambda x: torch.binomial(torch.full_like(x, 100), x),
        ),
        draws(
            "dropout",
            lambda s: [floats(256 * s, 512)],
            lambda seed, x: ops.random.dropout(seed, x, 0.1),
            lambda x: F.dropout(x, 0.1),
        ),
    ],
}
