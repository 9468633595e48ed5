"""A network with one hidden layer, on CuPy where there is a GPU and on NumPy otherwise."""

import functools

import numpy as np

try:
    import cupy as xp

    ENGINE = "CuPy on " + xp.cuda.runtime.getDeviceProperties(0)["name"].decode()
except (ImportError, RuntimeError):
    xp, ENGINE = np, "NumPy on the CPU"

BATCH = 64
CLASSES = 10


def load(path):
    with np.load(path) as arrays:
        return {name: xp.asarray(arrays[name]) for name in arrays.files}


# A resident process keeps this module, and so what has been loaded.
load_once = functools.cache(load)


def on_host(array):
    return array if xp is np else array.get()


def forward(weights, images):
    hidden = xp.maximum(images @ weights["w1"] + weights["b1"], 0)
    return hidden, hidden @ weights["w2"] + weights["b2"]


def gradients(weights, images, labels):
    """Of the cross-entropy, summed over the images."""
    hidden, logits = forward(weights, images)
    odds = xp.exp(logits - logits.max(axis=1, keepdims=True))
    error = odds / odds.sum(axis=1, keepdims=True) - xp.eye(CLASSES)[labels]
    back = (error @ weights["w2"].T) * (hidden > 0)
    return {"w1": images.T @ back, "b1": back.sum(axis=0), "w2": hidden.T @ error, "b2": error.sum(axis=0)}


def train(data, rate, width, epochs, part=slice(None), add_up=lambda sums: sums):
    """In data-parallel training, each task takes a `part` of every batch and `add_up` joins the gradients."""
    images, labels = data["train_images"], data["train_labels"]
    random = np.random.default_rng(0)
    shapes = {"w1": (images.shape[1], width), "b1": (width,), "w2": (width, CLASSES), "b2": (CLASSES,)}
    weights = {name: xp.asarray(random.normal(0, 0.1, shape)) for name, shape in shapes.items()}
    for _ in range(epochs):
        order = xp.asarray(random.permutation(len(images)))
        for first in range(0, len(images), BATCH):
            batch = order[first : first + BATCH][part]
            for name, gradient in add_up(gradients(weights, images[batch], labels[batch])).items():
                weights[name] -= rate / BATCH * gradient
    return weights


def accuracy(weights, data, split):
    return float((forward(weights, data[f"{split}_images"])[1].argmax(axis=1) == data[f"{split}_labels"]).mean())
