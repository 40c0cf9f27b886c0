"""A tf.keras MNIST script, ported. Each "was" comment holds the line that changed.

python examples/mnist_from_tf_keras.py [MNIST_STYLE.npz]
"""

import sys

import gingham
import gingham.keras

gingham.keras.install_backend()

import keras  # was: from tensorflow import keras
import numpy as np
from keras import layers, ops  # was: from tensorflow.keras import backend as K, layers

if len(sys.argv) > 1:
    data = np.load(sys.argv[1])
    x_train, y_train, x_test, y_test = (data[k] for k in ("x_train", "y_train", "x_test", "y_test"))
else:
    (x_train, y_train), (x_test, y_test) = keras.datasets.mnist.load_data()
# was: x[..., None] / 255.0, which is float64. `jit` keeps that type, and many GPUs lack it.
x_train, x_test = (x[..., None].astype("float32") / 255 for x in (x_train, x_test))


def confidence(y_true, y_pred):
    return ops.mean(ops.max(y_pred, axis=-1))  # was: K.mean(K.max(y_pred, axis=-1))


model = keras.Sequential(
    [
        keras.Input(x_train.shape[1:]),  # was: input_shape=... on the first layer
        layers.Conv2D(16, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dropout(0.25),
        layers.Dense(10, activation="softmax"),
    ]
)
loss = keras.losses.SparseCategoricalCrossentropy()
optimizer = keras.optimizers.Adam(learning_rate=3e-3)  # was: lr=3e-3
model.compile(optimizer, loss, metrics=["accuracy", confidence])
model.fit(x_train, y_train, batch_size=64, epochs=2, validation_split=0.1, verbose=2)


@gingham.jit  # was: @tf.function
def train_step(x, y):
    # was: with tf.GradientTape() as tape:
    #          value = loss(y, model(x, training=True))
    #      gradients = tape.gradient(value, model.trainable_variables)
    gradients = gingham.grad(lambda _: loss(y, model(x, training=True)))(model.trainable_variables)
    optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))


for start in range(0, len(x_train), 64):
    train_step(x_train[start : start + 64], y_train[start : start + 64])

print("Test accuracy:", model.evaluate(x_test, y_test, verbose=0, return_dict=True)["accuracy"])
