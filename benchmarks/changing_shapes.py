"""Training on 50 shuffled lengths or image sizes, in Keras and under `torch.compile`.

    python benchmarks/changing_shapes.py [NAME ...] [--beside CHECKOUT]

For each model it gives the programs compiled; a steady step's time over that of a program compiled
for its shape alone, at five of the sizes, and the greatest difference in their gradients' effect;
and what a new size costs after the first ten. `--beside` gives that cost in another checkout too,
whose process takes turns with this one. Every kernel cache starts empty.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path

import numpy as np

LENGTHS, SIDES = range(16, 216, 4), range(24, 74)
WORDS, WIDTH, BATCH = 2000, 128, 16
NEW_SIZES = slice(10, 20)
TURNS = 7


def keras_layers(name):
    import keras
    from keras import layers

    if name == "convnet":
        x = given = keras.Input((None, None, 3))
        for filters, stride in (32, 1), (64, 2), (64, 1):
            x = layers.Conv2D(filters, 3, stride, "same", use_bias=False)(x)
            x = layers.ReLU()(layers.BatchNormalization()(x))
        x = layers.Conv2D(128, 3, activation="relu")(layers.MaxPooling2D()(x))
        return given, layers.GlobalAveragePooling2D()(x)
    given = keras.Input((None,), dtype="int32")
    x = layers.Embedding(WORDS, WIDTH)(given)
    if name == "lstm":
        return given, layers.LSTM(WIDTH)(x)
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, WIDTH // 4)(x, x))
        wide = layers.Dense(4 * WIDTH, "gelu")(x)
        x = layers.LayerNormalization()(x + layers.Dense(WIDTH)(wide))
    return given, layers.GlobalAveragePooling1D()(x)


class KerasModel:
    def __init__(self, name):
        import gingham.keras

        gingham.keras.install_backend()
        import keras

        keras.utils.set_random_seed(0)
        given, x = keras_layers(name)
        self.model = keras.Model(given, keras.layers.Dense(10)(x))
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        self.model.compile(keras.optimizers.SGD(0.01), loss)
        self.start = self.model.get_weights()

    def step(self, x, y):
        self.model.train_on_batch(x, y)

    def update(self, x, y):
        """What one step from the first weights adds to them."""
        self.model.set_weights(self.start)
        self.step(x, y)
        pairs = zip(self.model.get_weights(), self.start, strict=True)
        return np.concatenate([(after - before).ravel() for after, before in pairs])


class TorchModel:
    def __init__(self, name):
        import torch
        from torch import nn

        torch.manual_seed(0)
        if name == "convnet":
            parts = []
            for before, after, stride in (3, 32, 1), (32, 64, 2), (64, 64, 1):
                parts += nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU()
            first = nn.Sequential(*parts, nn.MaxPool2d(2), nn.Conv2d(64, WIDTH, 3), nn.ReLU())
            second = nn.Flatten(2)
        elif name == "lstm":
            first, second = nn.Embedding(WORDS, WIDTH), nn.LSTM(WIDTH, WIDTH, batch_first=True)
        else:
            layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, "gelu", batch_first=True)
            first, second = nn.Embedding(WORDS, WIDTH), nn.TransformerEncoder(layer, 2)
        self.parts = nn.ModuleList([first, second, head := nn.Linear(WIDTH, 10)])

        def loss(x, y):
            if name == "convnet":
                pooled = second(first(x.permute(0, 3, 1, 2))).mean(2)
            else:
                pooled = second(first(x))[0][:, -1] if name == "lstm" else second(first(x)).mean(1)
            return nn.functional.cross_entropy(head(pooled), y)

        # Dynamo remembers shapes by code object, and each model is to start afresh.
        code = loss.__code__.replace(co_name=f"loss_{id(self)}")
        own = types.FunctionType(code, globals(), closure=loss.__closure__)
        self.loss, self.tensor = torch.compile(own, backend="gingham"), torch.from_numpy

    def step(self, x, y):
        self.parts.zero_grad()
        self.loss(self.tensor(x), self.tensor(y).long()).backward()

    def update(self, x, y):
        self.step(x, y)
        return np.concatenate([x.grad.numpy().ravel() for x in self.parts.parameters()])


MODELS = {
    f"{front}_{name}": (kind, name)
    for front, kind in (("keras", KerasModel), ("torch", TorchModel))
    for name in ("transformer", "lstm", "convnet")
}


def batches(name):
    sizes = random.Random(0).sample(SIDES if name == "convnet" else LENGTHS, 50)
    for n in sizes:
        rng = np.random.default_rng(n)
        if name == "convnet":
            x = rng.normal(size=(BATCH, n, n, 3)).astype("float32")
        else:
            x = rng.integers(WORDS, size=(BATCH, n - n % 7 % 4), dtype="int32")
        yield x, rng.integers(10, size=BATCH, dtype="int32")


def seconds(clock, function, *arguments):
    start = clock()
    function(*arguments)
    return clock() - start


def serve(model_name, clock):
    """Takes one new size for each line of input, and prints its time."""
    kind, name = MODELS[model_name]
    model = kind(name)
    for batch, _ in zip(batches(name), sys.stdin, strict=False):
        print(seconds(clock, model.step, *batch), flush=True)


def start_peer(checkout, options):
    command = [sys.executable, "-W", "ignore", __file__, "--serve", *options]
    cache = Path(os.environ["GINGHAM_CACHE_DIR"], "peer")
    environment = os.environ | {
        "PYTHONPATH": str(checkout / "src"),
        "GINGHAM_CACHE_DIR": str(cache),
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def measure(model_name, clock, peer):
    import gingham

    kind, name = MODELS[model_name]
    model, data, ours, theirs = kind(name), [*batches(name)], [], []
    with gingham.record() as record:
        for n, batch in enumerate(data):
            ours.append(seconds(clock, model.step, *batch))
            if peer and n < NEW_SIZES.stop:
                print(file=peer.stdin, flush=True)
                theirs.append(float(peer.stdout.readline()))

    ratios, errors = [], []
    for batch in sorted(data, key=lambda batch: batch[0].size)[4::10]:
        sides = model, kind(name)
        got, expected = (side.update(*batch) for side in sides)
        errors.append(np.abs(got - expected).max() / np.abs(expected).max())
        turns = [[seconds(clock, side.step, *batch) for side in sides] for _ in range(TURNS)]
        sized, alone = map(min, zip(*turns, strict=True))
        ratios.append(sized / alone)

    new = statistics.mean(ours[NEW_SIZES])
    before = f"{new / statistics.mean(theirs[NEW_SIZES]):.2f}" if peer else ""
    steady = f"{statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    cells = f"`{model_name}`", record.compiles, f"{max(errors):.0e}", steady, f"{new:.2f}", before
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a busy machine")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    if options.serve:
        return serve(options.names[0], clock)
    print(
        "| Model | Programs | Difference | Steady, over static | New size, s | Over the other's |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as os.environ["GINGHAM_CACHE_DIR"]:
        for name in options.names or MODELS:
            flags = [name, *["--cpu-time"] * options.cpu_time]
            peer = options.beside and start_peer(options.beside, flags)
            measure(name, clock, peer)
            if peer:
                peer.communicate()
    return None


if __name__ == "__main__":
    main()
