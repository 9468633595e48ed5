import torch
from torch import distributed
from witness import contribution, testify

distributed.init_process_group("gloo")
total = torch.tensor(contribution())
distributed.all_reduce(total)
testify(distributed.get_rank(), total.item())
distributed.destroy_process_group()
