"""A graph network and a policy's update, both in fp32. Each builds on the default device, at full size or `small`."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.benchmark.whole_steps.steps import ADAMW, Training, library


def gnn(small):
    nodes, features, width = (12, 8, 16) if small else (100_000, 128, 256)
    model = library("torch_geometric.nn").GAT(features, width, num_layers=3, out_channels=40, dropout=0.2, heads=4)
    x, edges, labels = torch.randn(nodes, features), torch.randint(nodes, (2, 10 * nodes)), torch.randint(40, (nodes,))
    return Training(model, lambda model: F.cross_entropy(model(x, edges), labels), optimizer=ADAMW, autocast=False)


def ppo(small):
    batch, width, choices = (8, 8, 8) if small else (512, 256, 8)
    layers = nn.Linear(64, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, choices + 1)
    states, actions = torch.randn(batch, 64), torch.randint(choices, (batch,))
    old_log_p, returns = -1.5 - torch.rand(batch), torch.randn(batch)

    def loss(model):
        output = model(states)
        policy = torch.distributions.Categorical(logits=output[:, :choices], validate_args=False)
        ratio = (policy.log_prob(actions) - old_log_p).exp()
        advantage = (returns - returns.mean()) / (returns.std() + 1e-8)
        surrogate = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        return -surrogate + F.mse_loss(output[:, choices], returns) - 0.01 * policy.entropy().mean()

    return Training(nn.Sequential(*layers), loss, optimizer=ADAMW, autocast=False, clip=True)
