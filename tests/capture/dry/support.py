import torch
from torch import nn

import nbprof


def mlp(width=256):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))


def train(model, optimizer, x, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()


def job(batch=600, device="cpu"):
    model = mlp().to(device)
    train(model, torch.optim.AdamW(model.parameters()), torch.randn(batch, 256, device=device))


def dry(code, **options):
    with nbprof.profile(dry=True, **options) as p:
        code()
    return p


def real(code, **options):
    with nbprof.profile(**options) as p:
        code()
    return p


def total(p, device="cpu"):
    return p.summary.memory[device].total_bytes


def said(p, words):
    return next((note for note in p.notes if words in note), "")
