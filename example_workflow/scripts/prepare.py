"""Splits the UCI handwritten digits (E. Alpaydin and C. Kaynak, 1998), as shipped with scikit-learn."""

import numpy as np
from sklearn.datasets import load_digits

digits = load_digits()
order = np.random.default_rng(0).permutation(len(digits.target))
arrays = {}
for split, chosen in zip(("train", "validation", "test"), np.split(order, [1200, 1500]), strict=True):
    arrays[f"{split}_images"], arrays[f"{split}_labels"] = digits.data[chosen] / 16, digits.target[chosen]
np.savez(snakemake.output[0], **arrays)
