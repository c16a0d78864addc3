"""The model of examples/plate_reader.py in PyTorch, with the same names for its parameters."""

import torch
from torch import nn


class Columns(nn.Module):
    def forward(self, features):
        return features[:, :, 0].permute(2, 0, 1)


class Outputs(nn.LSTM):
    def forward(self, steps):
        return super().forward(steps)[0]


def plate_reader(blocks, hidden=100, classes=70):
    layers, before = [], 1
    for channels, pooling in blocks:
        layers += [nn.Conv2d(before, channels, 3, padding=1), nn.BatchNorm2d(channels)]
        layers += [nn.ReLU(inplace=True), nn.MaxPool2d(pooling)]
        before = channels
    layers += [nn.Conv2d(before, before, (2, 1)), nn.BatchNorm2d(before), nn.ReLU(inplace=True)]
    layers += [Columns(), Outputs(before, hidden, 2, bidirectional=True)]
    return nn.Sequential(*layers, nn.Linear(2 * hidden, classes))


def loss(module, images, labels, lengths):
    scores = module(images).log_softmax(-1)
    steps = torch.full((len(images),), len(scores))
    return nn.functional.ctc_loss(scores, labels, steps, lengths, reduction="none").mean()


def training_step(module, optimiser):
    def step(*batch):
        optimiser.zero_grad()
        value = loss(module, *batch)
        value.backward()
        optimiser.step()
        return value.item()

    return step
