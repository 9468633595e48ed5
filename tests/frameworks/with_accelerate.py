import torch
from accelerate import Accelerator
from witness import contribution, testify

accelerator = Accelerator(cpu=True)
testify(accelerator.process_index, accelerator.reduce(torch.tensor(contribution()), "sum").item())
accelerator.end_training()
