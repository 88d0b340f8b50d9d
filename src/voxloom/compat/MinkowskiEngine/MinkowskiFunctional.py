"""`torch.nn.functional`, on the features of a sparse tensor or a field."""

from collections.abc import Callable
from typing import Any

from torch.nn import functional

from voxloom.compat.MinkowskiEngine.MinkowskiTensor import Tensor

_ROW_BY_ROW = """alpha_dropout batch_norm celu dropout elu gelu glu gumbel_softmax hardshrink hardsigmoid hardswish
hardtanh leaky_relu linear log_softmax logsigmoid normalize prelu relu relu6 rrelu selu sigmoid silu softmax softmin
softplus softshrink softsign tanh tanhshrink threshold""".split()  # noqa: SIM905
_LOSSES = """binary_cross_entropy binary_cross_entropy_with_logits cross_entropy hinge_embedding_loss kl_div l1_loss
mse_loss multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss nll_loss poisson_nll_loss smooth_l1_loss
soft_margin_loss""".split()  # noqa: SIM905


def _lifted(name: str) -> Callable[..., Any]:
    function, is_loss = getattr(functional, name), name in _LOSSES

    def on_features(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = function(input._F, *args, **kwargs)
        return result if is_loss else input._with(result)

    on_features.__name__ = on_features.__qualname__ = name
    return on_features


globals().update({name: _lifted(name) for name in (*_ROW_BY_ROW, *_LOSSES)})
