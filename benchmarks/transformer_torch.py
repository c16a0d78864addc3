"""The model of examples/transformer.py in PyTorch, as a rival and as an oracle."""

import torch
from torch import nn
from torch.nn import functional


class FusedBlock(nn.TransformerEncoderLayer):
    """The same weights, with `scaled_dot_product_attention` called directly and fewer copies."""

    def forward(self, x, *_, **__):
        attention, (batch, steps, _width) = self.self_attn, x.shape
        projected = functional.linear(
            self.norm1(x), attention.in_proj_weight, attention.in_proj_bias
        )
        parts = projected.split(x.shape[2], dim=2)
        q, k, v = (p.view(batch, steps, attention.num_heads, -1).transpose(1, 2) for p in parts)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + attention.out_proj(mixed.transpose(1, 2).reshape(x.shape))
        return x + self.linear2(functional.gelu(self.linear1(self.norm2(x))))


class TorchTransformer(nn.Module):
    """With the sizes of `model` and the weights `params`."""

    def __init__(self, model, params, block=nn.TransformerEncoderLayer):
        super().__init__()
        steps, width = params["positions"].shape
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.positions = nn.Parameter(torch.empty(steps, width))
        self.embed = nn.Embedding(model.vocabulary, width)
        self.blocks = nn.ModuleList(
            block(width, model.heads, 4 * width, **options) for _ in range(model.depth)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, model.vocabulary)
        self.load_state_dict({name: torch.tensor(x) for name, x in params.items()}, assign=True)
        self.mask = nn.Transformer.generate_square_subsequent_mask(
            steps, dtype=self.positions.dtype
        )

    def loss(self, tokens, labels):
        x = self.embed(tokens) + self.positions
        for block in self.blocks:
            x = block(x, self.mask, is_causal=True)
        return functional.cross_entropy(self.head(self.norm(x)).flatten(0, 1), labels.flatten())


def training_step(module, lr):
    decayed = {"params": [], "weight_decay": 0.1}
    undecayed = {"params": [], "weight_decay": 0.0}
    for name, tensor in module.named_parameters():
        (decayed if tensor.ndim == 2 and name != "positions" else undecayed)["params"].append(
            tensor
        )
    adam = torch.optim.AdamW([decayed, undecayed], lr, fused=True)

    def step(tokens, labels):
        adam.zero_grad()
        loss = module.loss(tokens, labels)
        loss.backward()
        adam.step()
        return loss.item()

    return step
