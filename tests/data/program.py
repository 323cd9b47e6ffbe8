"""The program that each format's tape was recorded from. The tests know its line numbers."""

import time

import torch

import tapeline

model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU())
optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
tapeline.start("recorded.tape", lines=True)
for step in range(3):
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
    with tapeline.span("pause", step=step):
        time.sleep(0.05)
    tapeline.counter("step", step)
tapeline.mark("done")
