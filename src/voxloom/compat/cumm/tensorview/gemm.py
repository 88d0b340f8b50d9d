"""The activations that a convolution's `act_type` can name."""

from enum import Enum


class Activation(Enum):
    None_ = 0
    ReLU = 1
    Sigmoid = 2
    LeakyReLU = 3
