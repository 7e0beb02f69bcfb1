"""EF21-SGDM inside an ordinary DDP script: torchrun --nproc-per-node 2 examples/ddp.py"""

import torch
from sklearn.datasets import load_digits
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

import ef21


def train(steps: int) -> tuple[float, float]:
    """Return the test accuracy, and the bytes that this rank sent in a step."""
    pixels, digits = load_digits(return_X_y=True)
    inputs, labels = torch.tensor(pixels / 8 - 1, dtype=torch.float32), torch.tensor(digits)
    is_test = torch.arange(len(labels)) % 5 == 0
    is_ours = labels % distributed.get_world_size() == distributed.get_rank()
    rows = (is_ours & ~is_test).nonzero().flatten()

    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
    model = DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.4)  # The momentum is the hook's.
    hook = ef21.ddp.register(model, optimizer)

    for _ in range(steps):
        batch = rows[torch.randint(len(rows), (32,))]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
        optimizer.step()

    accuracy = (network(inputs[is_test]).argmax(1) == labels[is_test]).float().mean().item()
    return accuracy, hook.exchange.bytes_sent / steps


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    accuracy, sent = train(steps=300)
    print(f"rank {distributed.get_rank()}: {accuracy:.1%} correct, {sent:,.0f} bytes sent a step")
    distributed.destroy_process_group()
