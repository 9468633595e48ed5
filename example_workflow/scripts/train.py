import network
import numpy as np

print("Computing with", network.ENGINE)
rate, width = float(snakemake.wildcards.rate), int(snakemake.wildcards.width)
weights = network.train(network.load(snakemake.input[0]), rate, width, snakemake.params.epochs)
np.savez(snakemake.output[0], rate=rate, **{name: network.on_host(array) for name, array in weights.items()})
