"""torch.compile, and the registered operators behind it."""

import importlib
import re
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import voxloom as vl
from tests.frameworks.cases import CASES
from tests.frameworks.scans import PLACES, gradients, network, scan
from tests.frameworks.suite import check_gradients, close
from voxloom.frameworks.op import OPS
from voxloom.frameworks.torch.library import schema


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "backend"), [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=pytest.mark.gpu)]
)
def test_a_unet_compiles_once_for_every_scan(place, backend):
    model, twin, counter = network(place), network(place), CompileCounterWithBackend(backend)
    compiled, counts = torch.compile(model, fullgraph=True, dynamic=True, backend=counter), []
    for seed, draws in enumerate([150, 90, 400]):
        x = scan(seed, draws, place)
        model.plan(x.sites)
        for _ in range(2):
            assert_close(gradients(model, x, compiled), gradients(twin, scan(seed, draws, place)), rtol=1e-3, atol=1e-3)
            counts.append(counter.frame_count)
    assert_close(model.state_dict(), twin.state_dict())
    assert counts[0] == counts[-1] > 0


@pytest.mark.slow
@pytest.mark.parametrize("place", PLACES)
def test_inference_compiles_with_inductor(place):
    model, counter, counts = network(place, channels=(4,)).eval(), CompileCounterWithBackend("inductor"), []
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for seed, draws in enumerate([150, 90]):
        x = scan(seed, draws, place)
        model.plan(x.sites)
        with torch.no_grad():
            assert_close(compiled(x).features, model(x).features, rtol=1e-3, atol=1e-3)
        counts.append(counter.frame_count)
    assert counts[0] == counts[-1] > 0


@pytest.mark.parametrize(
    ("name", "fullgraph"),
    [
        ("sparse_conv_transpose", True),
        ("voxel_pool_max", True),
        ("knn", True),
        pytest.param("sparse_conv", False, marks=pytest.mark.slow),
    ],
)
def test_planning_compiles_too(name, fullgraph):
    case = CASES[name]
    variables = [torch.tensor(array, requires_grad=True) for array in case.variables]
    y = torch.compile(case.call, fullgraph=fullgraph, backend="aot_eager")(
        *variables, *map(torch.tensor, case.constants)
    )
    close(y[0].detach().numpy(), case.reference(*case.variables, *case.constants)[0])
    check_gradients(case, [g.numpy() for g in torch.autograd.grad(y[0].square().sum(), variables)])


def test_forward_mode_inside_compile_is_never_zero():
    x, weight = scan(0), torch.randn(3, 3, 3, 3, 2)
    layer = lambda features: vl.subm_conv(x.with_features(features), weight).features  # noqa: E731
    expected = layer(x.features)
    tangent = torch.compile(lambda f: torch.func.jvp(layer, (f,), (f,))[1], backend="aot_eager")(x.features)
    assert_close(tangent, expected)


class Calls(TorchDispatchMode):
    """Keeps the first call of each of voxloom's operators."""

    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "voxloom":
            self.seen.setdefault(function, (args, kwargs))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("place", PLACES)
def test_opcheck(place):
    with Calls() as calls:
        for case in CASES.values():
            variables = [torch.tensor(array, device=place, requires_grad=True) for array in case.variables]
            y = case.call(*variables, *(torch.tensor(array, device=place) for array in case.constants))[0]
            if variables:
                y.sum().backward()
    names = {function.name().removeprefix("voxloom::"): function for function in calls.seen}
    assert {
        "conv",
        "conv_weight",
        "spmm",
        "segment_max",
        "segment_max_backward",
        "index_sites",
        "plan_generated",
    } <= set(names)
    for function, (arguments, options) in calls.seen.items():
        torch.library.opcheck(function, arguments, options, test_utils=("test_schema", "test_faketensor"))
    for name in ("conv", "spmm", "segment_max"):
        (first, *rest), options = calls.seen[names[name]]
        arrays = first.detach().requires_grad_(), *(t if t is None else t.detach() for t in rest)
        torch.library.opcheck(names[name], arrays, options)


def test_every_operator_has_named_and_typed_arguments():
    root = Path(vl.__file__).parent
    for path in root.rglob("*.py"):
        if re.search(r"\bOp\(", path.read_text()):
            importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts))
    schemas = {name: torch._C.parse_schema(schema(op)) for name, op in OPS.items()}
    assert [argument.name for argument in schemas["reverse_taps"].arguments] == ["table", "source"]


class Layer(torch.nn.Module):
    def __init__(self, x):
        super().__init__()
        self.x, self.conv = x, vl.nn.SubMConv(3, 2)

    def forward(self, features):
        return self.conv(self.x.with_features(features)).features


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_refused():
    x = scan(0)
    with pytest.raises(NotImplementedError, match="cannot be traced for TorchScript"):
        torch.jit.trace(Layer(x), (x.features,))
