"""Train a small network on scikit-learn's digits in `demo/`, average it under torchrun, and search.

With the path of a checkpoint, it prints that one's validation loss, as `distavg search --eval` needs.
"""

import os
import subprocess
import sys
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

import distavg

EPOCHS, AVERAGED = 30, 10

digits = load_digits()
order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
images, labels = (
    torch.tensor(digits.data, dtype=torch.float32)[order] / 16,
    torch.tensor(digits.target)[order],
)
TRAINING, VALIDATION = slice(400, None), slice(400)


def network() -> nn.Module:
    hidden = nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(64, 10))


@torch.no_grad()
def validation_loss(model: nn.Module) -> float:
    return nn.functional.cross_entropy(model.eval()(images[VALIDATION]), labels[VALIDATION]).item()


def loss_of(path: Path | str) -> float:
    model = network()
    model.load_state_dict(torch.load(path, weights_only=True)["model"])
    return validation_loss(model)


def noisy(batch: torch.Tensor) -> torch.Tensor:
    return batch + 0.2 * torch.randn(batch.shape)


def calibrate(model: nn.Module) -> None:
    """Batch norm's statistics, for these very weights."""
    torch.optim.swa_utils.update_bn(noisy(images[TRAINING]).split(256), model)


def train(folder: Path, seed: int = 0, epochs: int = EPOCHS) -> list[Path]:
    """A constant learning rate leaves the weights bouncing around a minimum, where averaging helps."""
    torch.manual_seed(seed)
    folder.mkdir(parents=True, exist_ok=True)
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    paths = [folder / f"epoch_{epoch}.pt" for epoch in range(1, epochs + 1)]
    for epoch, path in enumerate(paths, 1):
        model.train()
        for batch in torch.randperm(len(labels[TRAINING])).split(32):
            optimizer.zero_grad()
            nn.functional.cross_entropy(
                model(noisy(images[TRAINING][batch])), labels[TRAINING][batch]
            ).backward()
            optimizer.step()
        saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
        torch.save(saved | {"val_loss": validation_loss(model)}, path)
    return paths


def main() -> None:
    folder, launcher = Path("demo"), Path(__file__).resolve().parent.parent / "launch" / "local.sh"
    paths = train(folder / "run")[-AVERAGED:]
    (folder / "paths.txt").write_text("".join(f"run/{path.name}\n" for path in paths))
    settings = {"DISTAVG_PYTHON": sys.executable, "DISTAVG_RANKS": "2", "OMP_NUM_THREADS": "1"}
    subprocess.run([launcher, "paths.txt", "--force"], cwd=folder, env=os.environ | settings, check=True)

    print("\nA search, with each candidate's batch norm recomputed")
    found = distavg.search(
        folder / "run",
        validation_loss,
        goal="min",
        output=folder / "best.pt",
        model=network(),
        calibrate=calibrate,
        progress=lambda trial: print(f"  {trial.name:24} {trial.score:.4f}"),
        force=True,
    )
    print("\nValidation loss")
    for label, path in (
        ("last checkpoint", paths[-1]),
        (f"average of {AVERAGED}", folder / "averaged.pt"),
        (f"winner: {found.candidates[found.winner].name}", folder / "best.pt"),
    ):
        print(f"  {label:24} {loss_of(path):.4f}")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(loss_of(sys.argv[1]))
    else:
        main()
