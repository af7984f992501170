"""Teach a small network to tell three spirals apart, with DistributedDataParallel.

It runs on GPUs with NCCL and on CPUs with gloo, saves when asked to stop, and continues from its newest checkpoint.
"""

import argparse
import math
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from hpslurm import training

SPIRALS = 3


def spirals(points: int, seed: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(points) % SPIRALS
    radius = torch.rand(points, generator=generator)
    angle = 2 * math.pi * (labels / SPIRALS + radius) + 0.2 * torch.randn(points, generator=generator)
    return TensorDataset(torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), labels)


def join_process_group() -> torch.device:
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device)
        return device
    dist.init_process_group("gloo")
    return torch.device("cpu")


def train_one_epoch(
    model: nn.Module, optimizer: torch.optim.Optimizer, loader: DataLoader, device: torch.device
) -> float:
    total = torch.zeros((), device=device)
    for points, labels in loader:
        loss = nn.functional.cross_entropy(model(points.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.detach()
    dist.all_reduce(total)
    return total.item() / (len(loader) * dist.get_world_size())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--batch-size", type=int, default=32, help="for each process")
    arguments = parser.parse_args()

    device = join_process_group()
    is_first = dist.get_rank() == 0
    if is_first:
        print(f"world size {dist.get_world_size()}, backend {dist.get_backend()}")

    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, SPIRALS)).to(
        device
    )
    optimizer = torch.optim.Adam(network.parameters(), lr=arguments.lr)
    losses: list[float] = []
    if checkpoint := training.latest_checkpoint():
        state = torch.load(checkpoint / "state.pt", map_location=device)
        network.load_state_dict(state["network"])
        optimizer.load_state_dict(state["optimizer"])
        losses = state["losses"]
        if is_first:
            print(f"continuing after epoch {len(losses)}")
    model = DistributedDataParallel(network)
    # DDP sums gradients in another order on its first pass. With that spent here, a restart changes no bit.
    model(torch.zeros(1, 2, device=device)).sum().backward()

    data = spirals(max(2048, 16 * arguments.batch_size * dist.get_world_size()), seed=1)
    sampler = DistributedSampler(data, drop_last=True)
    loader = DataLoader(data, batch_size=arguments.batch_size, sampler=sampler)
    for epoch in range(len(losses), arguments.epochs):
        sampler.set_epoch(epoch)  # or every epoch would see the same order
        losses.append(train_one_epoch(model, optimizer, loader, device))
        if is_first:
            print(f"epoch {epoch + 1} loss {losses[-1]:.4f}")
            training.log_metrics(epoch + 1, loss=losses[-1])
            with training.checkpoint(epoch + 1, keep=2) as folder:
                state = {"network": network.state_dict(), "optimizer": optimizer.state_dict(), "losses": losses}
                torch.save(state, folder / "state.pt")
        if training.should_stop():
            break

    if is_first and len(losses) >= arguments.epochs:
        points, labels = spirals(1024, seed=2).tensors
        accuracy = (network(points.to(device)).argmax(dim=1).cpu() == labels).float().mean().item()
        print(f"loss fell from {losses[0]:.4f} to {losses[-1]:.4f}; accuracy on unseen points {accuracy:.1%}")
        training.log_metrics(world_size=dist.get_world_size(), losses=losses, accuracy=accuracy)
        torch.save(network.state_dict(), training.output_dir() / "model.pt")
    dist.barrier()  # no rank leaves while the first still saves
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
