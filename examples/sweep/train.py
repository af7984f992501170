"""Tell two interleaved spirals apart with a small network. One trial of a sweep."""

import argparse

import torch

from hpslurm import training


def spirals(count, seed):
    random = torch.Generator().manual_seed(seed)
    labels = torch.randint(2, (count,), generator=random)
    radius = torch.rand(count, generator=random).sqrt()
    angle = 9 * radius + torch.pi * labels
    points = torch.stack([radius * angle.cos(), radius * angle.sin()], 1)
    return 3 * points + 0.1 * torch.randn(count, 2, generator=random), labels


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--width", type=int, required=True)
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    points, labels = (each.to(device) for each in spirals(1000, seed=0))
    unseen, answers = (each.to(device) for each in spirals(1000, seed=1))
    torch.manual_seed(0)
    width = options.width
    layers = [torch.nn.Linear(2, width), torch.nn.Tanh(), torch.nn.Linear(width, width), torch.nn.Tanh()]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(width, 2)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), options.lr)

    done = 0
    if latest := training.latest_checkpoint():  # this trial's own, if its node was lost
        saved = torch.load(latest / "state.pt", map_location=device)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["step"]

    for step in range(done + 1, options.steps + 1):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(points), labels)
        loss.backward()
        optimizer.step()
        stops = training.should_stop()
        if stops or step % 100 == 0:
            print(f"step {step} loss {loss.item():.4f}")
            training.log_metrics(step, loss=loss.item())
            with training.checkpoint(step, keep=1) as folder:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
                torch.save(state, folder / "state.pt")
        if stops:
            return

    training.log_metrics(accuracy=(model(unseen).argmax(1) == answers).float().mean().item())
    torch.save(model.state_dict(), training.output_dir() / "model.pt")


if __name__ == "__main__":
    main()
