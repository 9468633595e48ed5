import json
from pathlib import Path

import network

print("Computing with", network.ENGINE)
data = network.load_once(snakemake.input.data)
model = network.load(snakemake.input.model)
score = {
    "rate": float(model["rate"]),
    "width": len(model["b1"]),
    "accuracy": network.accuracy(model, data, "validation"),
}
Path(snakemake.output[0]).write_text(json.dumps(score))
