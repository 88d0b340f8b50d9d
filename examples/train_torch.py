"""Train a sparse U-Net in PyTorch to tell posts from the ground. The loader plans each batch's kernel maps."""

from functools import partial

import torch
from posts import make_scan
from torch.utils.data import DataLoader

import voxloom as vl


def main():
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = vl.nn.SparseUNet(1, 2, channels=(8, 16)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    samples = [(vl.SparseTensor(features, coords), labels) for features, coords, labels in map(make_scan, range(8))]
    loader = DataLoader(samples, batch_size=2, shuffle=True, collate_fn=partial(vl.nn.collate, plan=model.plan))

    for _ in range(10):
        for x, labels in loader:
            loss = torch.nn.functional.cross_entropy(model(x.to(device)).features, labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    features, coords, labels = (torch.from_numpy(array).to(device) for array in make_scan(100))
    with torch.no_grad():
        predicted = model.eval()(vl.SparseTensor(features, coords)).features.argmax(1)
    print(f"accuracy on a new scan: {(predicted == labels).float().mean():.3f}")


if __name__ == "__main__":
    main()
