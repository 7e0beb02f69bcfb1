"""Classify handwritten digits. Each site holds some of the classes."""

import os
from itertools import chain, islice, repeat

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ef21

pixels, digits = load_digits(return_X_y=True)
images, classes = torch.tensor(pixels / 8 - 1, dtype=torch.float32), torch.tensor(digits)
site, sites = int(os.getenv("EF21_INDEX", "0")), int(os.getenv("EF21_WORKERS", "1"))
is_test = torch.arange(len(classes)) % 5 == 0
is_ours = (classes % sites == site) & ~is_test
loader = DataLoader(TensorDataset(images[is_ours], classes[is_ours]), 32, shuffle=True)

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.04, momentum=0.9)
optimizer = ef21.wrap(model, optimizer)
for inputs, labels in islice(chain.from_iterable(repeat(loader)), 450):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(inputs), labels).backward()
    optimizer.step()

correct = model(images[is_test]).argmax(1) == classes[is_test]
print(f"test accuracy {correct.float().mean():.1%}")
