"""What is particular to the Triton convolution: its layouts, half types, strides, streams and sizes."""

import pytest
import torch

from voxloom.primitives import Taps, conv
from voxloom.primitives.cuda.schedule import STRIP, schedule_taps

pytestmark = pytest.mark.parametrize("device", ["triton"], indirect=True)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def random_taps(taps, rows, device, density=0.3):
    table = torch.stack([torch.randperm(rows, dtype=torch.int32) for _ in range(taps)])
    table[torch.rand(taps, rows) > density] = -1
    return Taps.from_table(table.to(device), torch.empty(rows, 0, device=device))


def reference(x, weight, table, g, groups=1):
    """The result and both gradients, in float64."""
    x, weight = (tensor.detach().double().requires_grad_() for tensor in (x, weight))
    rows = torch.cat([x, x.new_zeros(1, x.shape[1])])[table.long()].unflatten(2, (groups, -1))
    y = torch.einsum("tmgi,tigo->mgo", rows, weight.unflatten(2, (groups, -1))).flatten(1)
    return y, *torch.autograd.grad(y, (x, weight), g.double())


def with_gradients(x, weight, taps, g, groups=1):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    y = conv(x, weight, taps, groups=groups)
    return y.detach(), *torch.autograd.grad(y, (x, weight), g)


def operands(taps, rows, inputs, outputs, device, dtype=torch.float32, groups=1):
    shapes = (rows, inputs), (taps, inputs // groups, outputs), (rows, outputs)
    x, weight, g = (torch.randn(shape).to(device, dtype) for shape in shapes)
    return x, weight, random_taps(taps, rows, device), g


def worst_error(x, weight, taps, g, groups=1):
    pairs = zip(with_gradients(x, weight, taps, g, groups), reference(x, weight, taps.table, g, groups))
    return torch.stack([(ours - exact).norm() / exact.norm() for ours, exact in pairs]).max().item()


@pytest.mark.parametrize(("taps", "rows"), [(1, 1), (8, 300), (27, 1100), (125, 70)])
def test_layouts_hold_the_table(device, taps, rows):
    plan = random_taps(taps, rows, device, density=0.1)
    table, schedule, pairs = plan.table.cpu(), schedule_taps(plan.table, lean=False)[0].cpu(), plan.pairs().cpu()
    places, words = rows + -rows % (2 * STRIP.value), -(-taps // 32)
    order, strips = schedule[: rows + words * places // STRIP.value].tensor_split([rows])
    links = schedule[-taps * rows :].view(taps, rows)
    assert links.equal(table[:, order.long()])
    assert order.sort().values.tolist() == list(range(rows))
    used = torch.nn.functional.pad(links >= 0, (0, places - rows)).view(taps, -1, STRIP.value).any(2)
    assert used.equal((strips.view(words, 1, -1) >> torch.arange(32)[:, None] & 1).flatten(0, 1)[:taps] == 1)
    for row, count, outputs in zip(table, pairs, pairs[taps:].view(taps, rows)):
        assert outputs[:count].tolist() == (row >= 0).nonzero().ravel().tolist()


def test_every_form_of_schedule_gives_the_same_bits(device, interpreted):
    x, weight, taps, g = operands(9, 150 if interpreted else 300_000, 4, 4, device, torch.float16)
    x, weight = (x.round(), weight.round()) if interpreted else (x, weight)  # its products round by the row's place
    lean = Taps.from_table(taps.table, x)
    lean.schedule(lean=True)
    first, *others = (conv(x, weight, plan) for plan in (taps, taps, lean, lean))
    torch.testing.assert_close(first, reference(x, weight, taps.table, g)[0].half())
    assert all(y.equal(first) for y in others) and len(lean.schedule()) < len(taps.schedule()) / 9


def test_more_taps_than_a_word_has_bits(device, interpreted):
    assert worst_error(*operands(35 if interpreted else 729, 20 if interpreted else 500, 3, 5, device)) < 1e-5


@pytest.mark.parametrize("groups", [1, 8])
def test_weights_with_any_strides(device, groups):
    x, weight, taps, g = operands(2, 40, 8, 8, device, groups=groups)
    outputs_first = weight.permute(2, 0, 1).contiguous().permute(1, 2, 0)
    taps_last = weight.permute(1, 2, 0).contiguous().permute(2, 0, 1)
    expected = reference(x, weight, taps.table, g, groups)[0].float()
    for view in outputs_first, taps_last:
        torch.testing.assert_close(conv(x, view, taps, groups=groups), expected)


@pytest.mark.parametrize("groups", [1, 4])
def test_a_symmetric_table_lists_half_its_links(device, groups):
    x, weight, taps, g = operands(1, 40, 4, 4, device, groups=groups)
    table = torch.cat([taps.table, torch.arange(40, dtype=torch.int32, device=device)[None], taps.reversed().table])
    plan = Taps.from_table(table, x, symmetric=True)
    assert worst_error(x, torch.cat([weight, 2 * weight, -weight]), plan, g, groups) < 1e-5
    assert len(plan.pairs()) == 2 * 41


def test_float16(device):
    assert worst_error(*operands(9, 140, 96, 40, device, torch.float16)) < 1e-3


def test_no_rows(device):
    y, dx, dw = with_gradients(*operands(3, 0, 4, 5, device))
    assert y.shape == (0, 5) and dx.shape == (0, 4) and dw.equal(torch.zeros(3, 4, 5, device=device))


def test_no_inputs(device):
    x, weight = torch.empty(0, 4, device=device), torch.randn(3, 4, 5, device=device)
    taps = Taps.from_table(torch.full((3, 7), -1, dtype=torch.int32, device=device), x)
    y, _, dw = with_gradients(x, weight, taps, torch.ones(7, 5, device=device))
    assert y.shape == (7, 5) and not y.any() and not dw.any()


def test_nan_reaches_only_the_rows_it_feeds(device):
    x, weight, taps, _ = operands(4, 50, 4, 5, device)
    x[0] = torch.nan
    assert conv(x, weight, taps, relu=True).isnan().all(1).equal((taps.table == 0).any(0))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("inputs", "outputs", "groups", "dtype"),
    [
        (4, 32, 1, torch.float16),
        (64, 64, 1, torch.float16),
        (384, 256, 1, torch.float16),
        (33, 18, 1, torch.float16),
        (128, 96, 1, torch.bfloat16),
        (64, 128, 4, torch.bfloat16),
        (200, 200, 200, torch.float16),
        (128, 160, 1, torch.float32),
    ],
)
def test_every_tile_is_right_and_repeats(device, inputs, outputs, groups, dtype):
    x, weight, taps, g = operands(27, 20_000, inputs, outputs, device, dtype, groups)
    tolerance = {torch.float16: 1e-3, torch.bfloat16: 5e-3, torch.float32: 2e-6}[dtype]
    assert worst_error(x, weight, taps, g, groups) < tolerance
    runs = [with_gradients(x, weight, Taps.from_table(taps.table, x), g, groups) for _ in range(4)]
    assert all(a.equal(b) for run in runs[1:] for a, b in zip(run, runs[0]))


@pytest.mark.gpu
def test_tf32_follows_pytorch(device, monkeypatch):
    arguments = operands(3, 500, 64, 64, device)
    assert worst_error(*arguments) < 2e-6
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert 1e-5 < worst_error(*arguments) < 2e-3


@pytest.mark.gpu
def test_side_stream(device):
    x, weight, taps, g = operands(27, 5000, 64, 64, device, torch.float16)
    expected = with_gradients(x, weight, taps, g)
    late, table = torch.zeros_like(x), torch.full_like(taps.table, -1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a kernel in any other stream would run before its inputs are there
        results = with_gradients(late.copy_(x), weight, Taps.from_table(table.copy_(taps.table), x), g)
        assert all(a.equal(b) for a, b in zip(results, expected))


@pytest.mark.gpu
def test_a_graph_replays_on_another_table(device):
    x, weight, taps, _ = operands(27, 5000, 64, 64, device, torch.float16)
    other, graph = random_taps(27, 5000, device, density=0.6), torch.cuda.CUDAGraph()
    expected = conv(x, weight, other)
    with torch.cuda.graph(graph):
        y = conv(x, weight, taps)
    taps.table.copy_(other.table)
    graph.replay()
    assert y.equal(expected)


@pytest.mark.gpu
def test_more_elements_than_int32_counts(device):
    if torch.cuda.mem_get_info()[0] < 22 << 30:
        pytest.skip("needs 22 GiB of GPU memory")
    rows, tail = 9_000_000, 1000
    table = torch.arange(rows, dtype=torch.int32, device=device) + torch.tensor([[-1], [0], [1]], device=device).int()
    table[2, -1] = -1
    x = torch.randn(rows, 256, dtype=torch.float16, device=device)
    weight, g = x[:768].view(3, 256, 256) / 16, torch.zeros_like(x)
    g[2 - tail :].normal_()
    y, dx, dw = with_gradients(x, weight, Taps.from_table(table, x), g)
    exact = reference(x[-tail:], weight, (table[:, -tail:] - (rows - tail)).clamp(min=-1), g[-tail:])
    for ours, expected in zip((y[1 - tail :], dx[-tail:], dw), (exact[0][1:], *exact[1:])):
        assert (ours - expected).norm() / expected.norm() < 1e-3


@pytest.mark.gpu
def test_few_taps_are_scheduled_once_that_pays(device):
    assert worst_error(*operands(8, 40_000, 256, 256, device, torch.float16)) < 1e-3
