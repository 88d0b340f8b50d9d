"""Train a small sparse U-Net in Paddle to tell posts from the ground."""

import paddle
from paddle.nn import functional
from posts import make_scan

import voxloom as vl


class Network(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        shapes, start = [(3, 3, 3, 1, 8), (2, 2, 2, 8, 8), (2, 2, 2, 8, 8)], paddle.nn.initializer.Normal(std=0.2)
        self.first, self.down, self.up = (self.create_parameter(shape, default_initializer=start) for shape in shapes)
        self.head = paddle.nn.Linear(8, 2)

    def forward(self, x):
        fine = x.with_features(functional.relu(vl.subm_conv(x, self.first).features))
        coarse = vl.sparse_conv(fine, self.down, stride=2)
        back = vl.sparse_conv_transpose(coarse, self.up, stride=2, onto=fine)
        return self.head(fine.features + functional.relu(back.features))


def load(seed):
    features, coords, labels = map(paddle.to_tensor, make_scan(seed))
    return vl.SparseTensor(features, coords), labels


def main():
    paddle.seed(0)
    model = Network()
    optimizer = paddle.optimizer.Adam(0.02, parameters=model.parameters())
    for x, labels in [load(seed) for seed in range(4)] * 15:
        functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
        optimizer.clear_grad()

    x, labels = load(100)
    print(f"accuracy on a new scan: {(model(x).argmax(1) == labels).numpy().mean():.3f}")


if __name__ == "__main__":
    main()
