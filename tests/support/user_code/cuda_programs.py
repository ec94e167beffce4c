"""What users run on an NVIDIA card with PyTorch. As a program, it prints what the function named returns."""

import json
import os
import sys
import time
from pathlib import Path

import torch


def cards():
    return [f"GPU-{torch.cuda.get_device_properties(n).uuid}" for n in range(torch.cuda.device_count())]


def square(x):
    on_card = torch.tensor(x, device="cuda")
    return (on_card @ on_card).cpu().numpy()


def trace():
    return torch.eye(8, device="cuda").trace().item()


def compiled():
    """Triton builds and caches a kernel."""
    return torch.compile(lambda x: (x * 2 + 1).sum())(torch.ones(8, device="cuda")).item()


def loaded():
    """The loader's workers pass their batches through /dev/shm."""
    batches = torch.utils.data.DataLoader(torch.arange(100), batch_size=10, num_workers=2, pin_memory=True)
    return sum(batch.cuda().sum().item() for batch in batches)


def reduced():
    torch.distributed.init_process_group("nccl")
    total = torch.full((1,), 3.0, device="cuda")
    torch.distributed.all_reduce(total)
    torch.distributed.destroy_process_group()
    return total.item()


def trained():
    """Its first attempt stops at step 50, until it is killed. Returns its first step, and what it learned."""
    state = Path(os.environ["EDGESCHED_CHECKPOINT_DIR"]) / "state"
    first, weight = torch.load(state) if state.exists() else (0, torch.zeros(1, device="cuda"))
    for step in range(first, 100):
        if step == 50 and os.environ["EDGESCHED_ATTEMPT"] == "1":
            torch.save((step, weight), state)
            print("saved", flush=True)
            time.sleep(600)
        weight += 1
    return first, weight.item()


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
