"""Replace a pasted Laplacian loss in a training loop: here a small net learns to undo a blur."""

import torch
from torch import nn

import lapgan_fast as lf

torch.manual_seed(0)
net = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 3, 3, padding=1))
optimizer = torch.optim.Adam(net.parameters(), lr=5e-3)

for step in range(101):
    sharp = lf.pyr_up(torch.rand(8, 3, 8, 8), 32, filter="box")
    blurred = lf.pyr_up(lf.pyr_down(sharp))
    # This replaces RIFE's loss = LapLoss(max_levels=5)(blurred + net(blurred), sharp)
    loss = lf.laplacian_loss(blurred + net(blurred), sharp, preset="rife")
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.4f}")
