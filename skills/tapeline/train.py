"""Classifies recordings of a sensor. It has one fault, which SKILL.md finds and fixes."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

LENGTH, BANDS, CLASSES = 16_384, 64, 4


class Recordings(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self) -> None:
        self.signals = torch.randn(128, BANDS, LENGTH // BANDS)

    def __len__(self) -> int:
        return len(self.signals)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        signal = self.signals[index]
        energy = torch.tensor([sum(x * x for x in band) for band in signal.tolist()])
        return energy.log(), index % CLASSES


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the model is too small to share out
    model = nn.Sequential(nn.Linear(BANDS, 128), nn.ReLU(), nn.Linear(128, CLASSES))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    loader = DataLoader(Recordings(), batch_size=32, shuffle=True)
    for _ in range(10):
        for energies, labels in loader:
            loss = nn.functional.cross_entropy(model(energies), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    print(f"loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
