"""One task of a data-parallel training. The tasks meet at MASTER_ADDR:MASTER_PORT to add up gradients."""

import json
import os
import socket
import sys
import time
from pathlib import Path

import network
import numpy as np

RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
MASTER = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


def meet():
    """Rank 0 gets a connection to each of the others; they get one to rank 0."""
    if RANK == 0:
        with socket.create_server(MASTER) as server:
            return [server.accept()[0] for _ in range(WORLD_SIZE - 1)]
    for _ in range(600):
        try:
            return [socket.create_connection(MASTER)]
        except ConnectionRefusedError:
            time.sleep(0.1)
    sys.exit(f"Rank 0 is not listening at {MASTER}.")


def add_up(gradients):
    flat = np.concatenate([network.on_host(gradient).ravel() for gradient in gradients.values()])
    if RANK == 0:
        flat += sum(np.frombuffer(peer.recv(flat.nbytes, socket.MSG_WAITALL)) for peer in peers)
    for peer in peers:
        peer.sendall(flat.tobytes())
    if RANK != 0:
        flat = np.frombuffer(peers[0].recv(flat.nbytes, socket.MSG_WAITALL))
    pieces = np.split(flat, np.cumsum([gradient.size for gradient in gradients.values()])[:-1])
    return {
        name: network.xp.asarray(piece).reshape(gradients[name].shape)
        for name, piece in zip(gradients, pieces, strict=True)
    }


data_file, scores_file, epochs, output = sys.argv[1:]
print(f"Task {RANK} of {WORLD_SIZE} is computing with {network.ENGINE}")
peers = meet()
for peer in peers:
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
data = network.load(data_file)
best = max(json.loads(Path(scores_file).read_text()), key=lambda score: score["accuracy"])
weights = network.train(data, best["rate"], best["width"], int(epochs), slice(RANK, None, WORLD_SIZE), add_up)
if RANK == 0:
    accuracies = {f"{split}_accuracy": network.accuracy(weights, data, split) for split in ("validation", "test")}
    Path(output).write_text(json.dumps(best | accuracies | {"engine": network.ENGINE}, indent=1))
