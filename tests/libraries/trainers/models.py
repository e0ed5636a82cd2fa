"""Tiny models, most of whose sizes divide by neither 2 nor 3."""

import torch
from torch import nn

from trainers import VOCABULARY


class Net(nn.Module):
    """A tied weight, a frozen layer, a buffer, and a parameter with fewer elements than there are ranks."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 7)
        self.up = nn.Linear(7, 11)
        self.frozen = nn.Linear(11, 5).requires_grad_(False)
        self.down = nn.Linear(5, 7)
        self.head = nn.Linear(7, VOCABULARY)
        self.head.weight = self.embed.weight
        self.gain = nn.Parameter(torch.ones(1))
        self.register_buffer("offset", torch.randn(7))

    def forward(self, tokens):
        hidden = self.embed(tokens)
        hidden = self.down(self.frozen(self.up(hidden + self.offset.to(hidden.dtype)).tanh()))
        logits = self.head(hidden) * self.gain
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens.flatten())


def two_groups(model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": 0.1},
        {"params": [parameter for parameter in trained if parameter.ndim == 1], "weight_decay": 0.0},
    ]


def llama():
    """With tied embeddings and a frozen matrix."""
    import transformers

    config = transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=VOCABULARY,
        hidden_size=7,
        intermediate_size=11,
        num_hidden_layers=2,
        num_attention_heads=1,
        head_dim=4,
        tie_word_embeddings=True,
    )
    model = transformers.LlamaForCausalLM(config)
    model.model.layers[0].mlp.up_proj.requires_grad_(False)
    return model
