import json
from pathlib import Path

import network

print("Computing with", network.ENGINE)
data = network.load(snakemake.input.data)
scores = [
    {"rate": float(model["rate"]), "width": len(model["b1"]), "accuracy": network.accuracy(model, data, "validation")}
    for model in map(network.load, snakemake.input.models)
]
Path(snakemake.output[0]).write_text(json.dumps(scores, indent=1))
