import json
from pathlib import Path

from matplotlib.figure import Figure

scores, final = (json.loads(Path(path).read_text()) for path in (snakemake.input.scores, snakemake.input.final))
figure = Figure(figsize=(6.5, 4), layout="constrained")
axes = figure.subplots()
for width in sorted({score["width"] for score in scores}):
    points = sorted((score["rate"], score["accuracy"]) for score in scores if score["width"] == width)
    axes.semilogx(*zip(*points, strict=True), marker="o", label=f"{width} hidden units")
title = f"Best model: {final['test_accuracy']:.1%} on the test set ({final['engine']})"
axes.set(xlabel="learning rate", ylabel="validation accuracy", title=title)
axes.legend()
figure.savefig(snakemake.output[0], dpi=120)
print(title)
