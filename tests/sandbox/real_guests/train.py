"""A training loop for torchrun, which saves at the signal and goes on from its checkpoint."""

import os
import signal
import time

import torch
from torch import distributed

stop = []
signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
distributed.init_process_group("gloo")
rank = distributed.get_rank()
step, weight = torch.load("checkpoint") if os.path.exists("checkpoint") else (0, torch.zeros(1))
print(f"Rank {rank} of {distributed.get_world_size()} begins at step {step}.")

# The first run lasts until it is stopped.
last_step = step + 3 if step else None
while step != last_step:
    summed = torch.tensor([rank + 1.0, len(stop)])
    distributed.all_reduce(summed)
    step, weight = step + 1, weight + summed[0]
    if summed[1]:
        torch.save((step, weight), "checkpoint")
        print(f"Saved step {step}.")
        break
    time.sleep(1)
else:
    print(f"Done: {weight.item() / step:g} a step.")
