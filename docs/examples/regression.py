"""An ensemble's variance on a regression: small among the data, large far from it."""

import torch
from torch import nn

import hatchrun

torch.manual_seed(0)
x = torch.randn(128, 10)
y = x @ torch.randn(10, 1) + 0.1 * torch.randn(128, 1)
model = nn.Sequential(nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 1))

# Either let hatchrun train the members...
ensemble = hatchrun.fit(model, (x, y), epochs=60)
near, far = ensemble.predict(x), ensemble.predict(x + 5)
print(f"squared error: {(near.mean - y).square().mean():.4f}")
print(f"variance near the data: {near.variance.mean():.4f}")
print(f"variance far from it: {far.variance.mean():.4f}")

# ...or take re-initialised copies into a loop of your own.
members = hatchrun.ensemble(model, num_members=5)
optimiser = torch.optim.Adam(members.parameters(), lr=0.01)
for _ in range(200):
    optimiser.zero_grad()
    outputs = torch.stack([member(x) for member in members])
    (outputs - y).square().mean().backward()
    optimiser.step()
print(f"squared error, own loop: {(outputs.mean(0) - y).square().mean():.4f}")
