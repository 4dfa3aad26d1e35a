"""Datasets and transforms that take known times. A spawned worker can import them."""

import random
import time

import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset, default_collate, get_worker_info

#: Milliseconds for each call.
MS = {"dataset": 1, "Blur": 6, "Jitter": 2, "crop": 3, "collate": 4}


def take(stage):
    time.sleep(MS[stage] / 1000)


class Blur:
    def __call__(self, x):
        take("Blur")
        return x + random.random()


class Jitter(nn.Module):
    def forward(self, x):
        take("Jitter")
        return x + torch.rand(())


def crop(x):
    take("crop")
    return x[:3]


def collate(samples):
    take("collate")
    return default_collate(samples)


class Compose:
    def __init__(self, *transforms):
        self.transforms = list(transforms)

    def __call__(self, x):
        for transform in self.transforms:
            x = transform(x)
        return x


class Images(Dataset):
    def __init__(self, size=8, transform=None):
        self.size, self.transform = size, transform or Compose(Blur(), Jitter(), crop)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        take("dataset")
        return self.transform(torch.full((4,), float(index)))


class Stream(IterableDataset):
    def __init__(self):
        self.images = Images()

    def __iter__(self):
        worker = get_worker_info()
        first, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        return (self.images[index] for index in range(first, len(self.images), stride))
