"""Train a small network on scikit-learn's digits, and average its last checkpoints under torchrun."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

EPOCHS, AVERAGED = 30, 10

digits = load_digits()
order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
images, labels = (
    torch.tensor(digits.data, dtype=torch.float32)[order] / 16,
    torch.tensor(digits.target)[order],
)
TRAINING, VALIDATION = slice(400, None), slice(400)


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))


@torch.no_grad()
def validation_loss(state_dict: dict[str, torch.Tensor]) -> float:
    model = network()
    model.load_state_dict(state_dict)
    return nn.functional.cross_entropy(model(images[VALIDATION]), labels[VALIDATION]).item()


def train(folder: Path, seed: int = 0, epochs: int = EPOCHS) -> list[Path]:
    """A constant learning rate leaves the weights bouncing around a minimum, where averaging helps."""
    torch.manual_seed(seed)
    folder.mkdir(parents=True, exist_ok=True)
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    paths = [folder / f"epoch_{epoch}.pt" for epoch in range(1, epochs + 1)]
    for epoch, path in enumerate(paths, 1):
        for batch in torch.randperm(len(labels[TRAINING])).split(32):
            noisy = images[TRAINING][batch] + 0.2 * torch.randn(len(batch), 64)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(noisy), labels[TRAINING][batch]).backward()
            optimizer.step()
        state = model.state_dict()
        saved = {"model": state, "optimizer": optimizer.state_dict(), "epoch": epoch}
        torch.save(saved | {"val_loss": validation_loss(state)}, path)
    return paths


def main() -> None:
    launcher = Path(__file__).resolve().parent.parent / "launch" / "local.sh"
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        paths = train(folder / "run")[-AVERAGED:]
        (folder / "paths.txt").write_text("".join(f"run/{path.name}\n" for path in paths))
        settings = {"DISTAVG_PYTHON": sys.executable, "DISTAVG_RANKS": "2", "OMP_NUM_THREADS": "1"}
        subprocess.run([launcher, "paths.txt"], cwd=folder, env=os.environ | settings, check=True)
        print("\nValidation loss")
        for label, path in (
            ("last checkpoint", paths[-1]),
            (f"average of {AVERAGED}", folder / "averaged.pt"),
        ):
            print(f"  {label:16} {validation_loss(torch.load(path, weights_only=True)['model']):.4f}")


if __name__ == "__main__":
    main()
