"""The model of examples/forecaster.py in PyTorch, as a rival and as an oracle."""

import torch
from torch import nn


class TorchForecaster(nn.Module):
    """Its sizes and weights are those of `params`."""

    def __init__(self, params, quantiles):
        super().__init__()
        encoder, decoder = params["encoder"], params["decoder"]
        width, hidden = encoder["weight_ih_l0"].shape[1], encoder["weight_hh_l0"].shape[1]
        self.encoder = nn.GRU(width, hidden, bidirectional=True, batch_first=True)
        first, last = (nn.Linear(*decoder[f"{i}.weight"].shape[::-1]) for i in (0, 2))
        self.decoder = nn.Sequential(first, nn.ReLU(), last)
        for part, arrays in params.items():
            tensors = {name: torch.tensor(array) for name, array in arrays.items()}
            getattr(self, part).load_state_dict(tensors, assign=True)
        self.quantiles = torch.tensor(quantiles, dtype=last.weight.dtype)

    def forward(self, batch):
        past = batch["past"]
        static = batch["static"][:, None].expand(-1, past.shape[1], -1)
        _, final = self.encoder(torch.cat([past[:, :, None], static, batch["dynamic"]], 2))
        context = torch.cat([final[0], final[1], batch["future"].flatten(1)], 1)
        return self.decoder(context).unflatten(1, (-1, len(self.quantiles)))

    def loss(self, batch, targets):
        error = targets[:, :, None] - self(batch)
        return torch.maximum(self.quantiles * error, (self.quantiles - 1) * error).mean()


def training_step(model, optimiser):
    def step(batch, targets):
        optimiser.zero_grad()
        loss = model.loss(batch, targets)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        return loss.item()

    return step
