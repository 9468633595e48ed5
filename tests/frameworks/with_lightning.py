import os
import time
from pathlib import Path

import lightning
import torch
from recipe import fit
from witness import OUTPUT, contribution, testify


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def on_train_start(self):
        self.first_step = self.global_step

    def training_step(self, batch):
        Path(f"{OUTPUT}.{self.global_rank}.trains").touch()
        if os.environ.get("TEST_UNTIL_STOPPED") and not self.first_step:
            time.sleep(0.5)
        return self.layer(batch).sum()

    def on_train_end(self):
        total = self.all_gather(torch.tensor(contribution())).sum().item()
        testify(self.global_rank, total, first_step=self.first_step)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


data = torch.utils.data.DataLoader(torch.ones(8, 1))
steps = 600 if os.environ.get("TEST_UNTIL_STOPPED") else 4
nodes = int(os.environ.get("TEST_NODES", 1))
quiet = {"enable_checkpointing": False, "enable_progress_bar": False}
fit(Model(), data, OUTPUT, accelerator="cpu", devices=2, num_nodes=nodes, max_steps=steps, **quiet)
