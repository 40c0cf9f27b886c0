"""Five steps of a VAE and of a GAN with a gradient penalty, written as for TensorFlow.

Run as a script, it prints their losses as JSON. The random draws come with the data.
"""

import json

import keras
import numpy as np
import tensorflow as tf
from keras import layers

STEPS, BATCH = 5, 8


def network(shape, *stack):
    model, rng = keras.Sequential([keras.Input(shape), *stack]), np.random.default_rng(len(stack))
    model.set_weights([rng.normal(0, 0.3, tuple(w.shape)) for w in model.weights])
    return model


def encoder(outputs):
    convolution = layers.Conv2D(4, 3, strides=2, padding="same")
    stack = convolution, layers.LeakyReLU(), layers.Flatten(), layers.Dense(8, tf.nn.tanh)
    return network((8, 8, 1), *stack, layers.Dense(outputs))


def decoder():
    grow = layers.Conv2DTranspose(1, 3, strides=2, padding="same", activation="sigmoid")
    return network((2,), layers.Dense(32, "relu"), layers.Reshape((4, 4, 2)), grow)


class VAE(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = encoder(4), decoder()

    def loss_of(self, data):
        mean, log_variance = tf.split(self.encoder(data["image"]), 2, axis=1)
        copy = self.decoder(mean + tf.exp(log_variance / 2) * data["noise"])
        error = tf.reduce_sum(keras.losses.binary_crossentropy(data["image"], copy), axis=(1, 2))
        divergence = tf.reduce_sum(tf.square(mean) + tf.exp(log_variance) - log_variance - 1, 1)
        return tf.reduce_mean(error + divergence / 2)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.loss_of(data)
        weights = self.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return {"total": loss}


class GAN(keras.Model):
    def __init__(self):
        super().__init__()
        self.critic, self.generator = encoder(1), decoder()
        self.critic_optimizer = keras.optimizers.Adam(0.01)

    def train_step(self, data):
        real = data["image"]
        with tf.GradientTape(persistent=True) as tape:
            fake = self.generator(data["noise"])
            between = real + data["share"] * (fake - real)
            with tf.GradientTape() as inner:
                inner.watch(between)
                score = self.critic(between)
            slope = tf.sqrt(tf.reduce_sum(inner.gradient(score, between) ** 2, [1, 2, 3]))
            generator_loss = -tf.reduce_mean(self.critic(fake))
            penalty = tf.reduce_mean((slope - 1) ** 2)
            critic_loss = 10 * penalty - generator_loss - tf.reduce_mean(self.critic(real))
        critic, generator = self.critic.trainable_weights, self.generator.trainable_weights
        gradients = tape.gradient(critic_loss, critic), tape.gradient(generator_loss, generator)
        self.critic_optimizer.apply(gradients[0], critic)
        self.optimizer.apply(gradients[1], generator)
        return {"critic": critic_loss, "generator": generator_loss, "penalty": penalty}


def data():
    rng, rows = np.random.default_rng(0), STEPS * BATCH
    shapes = {"image": (rows, 8, 8, 1), "noise": (rows, 2), "share": (rows, 1, 1, 1)}
    return {name: rng.random(shape, "float32") for name, shape in shapes.items()}


def losses(model, **options):
    found = []
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: found.append(dict(logs))
    )
    model.compile(keras.optimizers.Adam(0.01), **options)
    model.fit(data(), batch_size=BATCH, shuffle=False, verbose=0, callbacks=[note])
    return [[float(step[name]) for name in sorted(step)] for step in found]


if __name__ == "__main__":
    print(
        json.dumps({"backend": keras.backend.backend(), "VAE": losses(VAE()), "GAN": losses(GAN())})
    )
