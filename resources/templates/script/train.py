"""Replace this script with yours. It needs no edit."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=32)
parser.add_argument("--width", type=int, default=256)
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--fused", action="store_true")
options = parser.parse_args()

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
points = torch.randn(8192, 128)
data = TensorDataset(points, points[:, :10].argmax(dim=1))
loader = DataLoader(data, batch_size=options.batch, shuffle=True, drop_last=True)
model = nn.Sequential(nn.Linear(128, options.width), nn.ReLU(), nn.Linear(options.width, 10))
optimizer = torch.optim.Adam(model.to(device).parameters(), fused=options.fused)

for epoch in range(options.epochs):
    for inputs, targets in loader:
        loss = nn.functional.cross_entropy(model(inputs.to(device)), targets.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch + 1}: loss {loss.item():.3f}")
