"""PyTorch's training tools: higher derivatives, torch.func, mixed precision and checkpointing."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import voxloom as vl
from tests.frameworks.scans import PLACES, gradients, network, scan


@pytest.mark.parametrize("place", PLACES)
def test_a_gradient_penalty_through_a_unet(place):
    model, x = network(place).double(), scan(0, 60, place, torch.float64)
    weight = model.down[0].conv.weight
    step = torch.randn_like(weight)

    def penalty():
        features = x.features.clone().requires_grad_()
        score = model(x.with_features(features)).features.tanh().sum()
        return torch.autograd.grad(score, features, create_graph=True)[0].square().sum()

    (gradient,), values = torch.autograd.grad(penalty(), weight), []
    for move in (1e-7, -2e-7):
        weight.data += move * step
        values.append(penalty())
    assert_close((gradient * step).sum(), (values[0] - values[1]) / 2e-7, rtol=1e-4, atol=0)


def pooled_energy(x):
    def energy(weight):
        return vl.sparse_pool(vl.sparse_conv(x, weight, stride=2), 2, reduce="mean").features.pow(3).sum()

    return energy, torch.randn(2, 2, 2, 3, 1, generator=torch.Generator().manual_seed(0)).to(x.features)


@pytest.mark.parametrize("place", PLACES)
def test_func_transforms_agree_with_autograd(place):
    x = scan(0, 40, place)
    energy, weight = pooled_energy(x)
    hessian, pull = torch.func.hessian(energy)(weight), torch.func.vjp(energy, weight)[1]
    mapped = torch.func.vmap(torch.func.grad(energy))(torch.stack([weight, 2 * weight]))
    gradient = torch.autograd.functional.jacobian(energy, weight)  # on the plans that the transforms cached
    assert_close(pull(weight.new_ones(()))[0], gradient)
    assert_close(mapped, torch.stack([gradient, 4 * gradient]))
    assert_close(hessian, torch.autograd.functional.hessian(energy, weight), rtol=1e-4, atol=1e-4)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(energy(forward_ad.make_dual(weight, weight))).tangent
    assert_close(tangent, 3 * energy(weight), rtol=1e-4, atol=1e-4)


def test_plans_outlive_nested_transforms(device):
    x = scan(0, 10, device)
    energy = lambda scale: vl.sparse_pool(x.with_features(scale * x.features), 2).features.square().sum()  # noqa: E731
    one = x.features.new_ones(())
    assert_close(torch.func.grad(torch.func.grad(energy))(one), torch.func.grad(energy)(one))  # both are 2 · energy(1)
    assert_close(torch.func.grad(energy)(one), 2 * energy(one))


def test_what_func_cannot_do_is_refused():
    energy, weight = pooled_energy(scan(0, 40))
    with pytest.raises(NotImplementedError, match="forward mode inside forward mode"):
        torch.func.jacfwd(torch.func.jacfwd(energy))(weight)
    clouds = torch.stack([torch.zeros(3, 3), torch.eye(3)])
    with pytest.raises(ValueError, match="no one size of result"):
        torch.func.vmap(lambda points: vl.voxel_pool(points, None, 0.5).points)(clouds)


def test_func_differentiates_a_unet_in_a_sparse_tensor():
    model, x = network().eval(), scan(0)
    score = lambda x: model(x).features.square().sum()  # noqa: E731
    gradient = torch.func.grad(score)(x)
    tangent = torch.func.jvp(score, (x,), (x,))[1]
    (expected,) = torch.autograd.grad(score(x.with_features(x.features.requires_grad_())), x.features)
    assert gradient.sites is x.sites
    assert_close((gradient.features, tangent), (expected, (expected * x.features).sum()))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("place", PLACES)
def test_autocast_with_a_gradient_scaler(place, dtype):
    model, x = network(place), scan(0, 600, place)
    expected = torch.cat([gradient.flatten() for gradient in gradients(model, x)[1:]])
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for scale, overflows in [(2.0**127, True), (2.0, False)]:
        scaler, before = torch.amp.GradScaler(place, init_scale=scale), model.stem[0].conv.weight.clone()
        optimizer.zero_grad()
        with torch.autocast(place, dtype):
            y = model(x).features
        scaler.scale(y.float().square().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert y.dtype == dtype
        assert (scaler.get_scale() < scale) == torch.equal(before, model.stem[0].conv.weight) == overflows
    found = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    assert found.dtype == torch.float32 and (found - expected).norm() < 0.1 * expected.norm()


def test_half_features_need_autocast():
    x, weight = scan(0).to(torch.float16), torch.ones(3, 3, 3, 3, 2, requires_grad=True)
    with pytest.raises(TypeError, match=r"float16.*float32"):
        vl.subm_conv(x, weight)
    with torch.autocast("cpu", torch.float16):
        y = vl.subm_conv(x, weight).features
    assert (y.dtype, torch.autograd.grad(y.sum(), weight)[0].dtype) == (torch.float16, torch.float32)


@pytest.mark.parametrize("place", PLACES)
def test_checkpointing_keeps_no_activation(place):
    model, activations = network(place), []
    expected = gradients(model, scan(0, device=place))
    model.head.register_forward_pre_hook(lambda _, inputs: activations.append(weakref.ref(inputs[0].untyped_storage())))

    def checkpointed(x):
        y = checkpoint(model, x, use_reentrant=False)
        assert activations[0]() is None
        return y

    assert_close(gradients(model, scan(0, device=place), checkpointed), expected, rtol=0, atol=0)


def test_reentrant_checkpointing():
    layer, x = vl.nn.SparseConv(3, 2, 2, stride=2), scan(0)
    features = x.features.requires_grad_()
    checkpoint(lambda f: layer(x.with_features(f)).features, features, use_reentrant=True).square().sum().backward()
    assert_close(layer.weight.grad, gradients(layer, x)[1])


def test_results_repeat_on_any_number_of_threads():
    model, threads = network(channels=(8, 16)).eval(), vl.get_num_threads()

    def work(_):
        points = torch.randn(6000, 3, generator=torch.Generator().manual_seed(0))
        pooled = vl.voxel_pool(points, points, 0.15)
        pose = vl.register(points, points + 0.01, max_iterations=3).T_target_source
        return *gradients(model, vl.SparseTensor(pooled.features, pooled.coords)), pose

    try:
        vl.set_num_threads(1)
        expected = work(0)
        vl.set_num_threads(4)
        with ThreadPoolExecutor(3) as pool:
            assert_close([work(0), *pool.map(work, range(3))], [expected] * 4, rtol=0, atol=0)
    finally:
        vl.set_num_threads(threads)


def test_maps_die_with_their_tensors():
    layers, weight = (vl.nn.SubMConv(3, 3), vl.nn.SparseConv(3, 3, 2, stride=2)), torch.ones(1, 1, 1, 3, 3)
    lasting, seen = scan(0, 20), []
    gc.disable()
    try:
        for step in range(1000):
            x = scan(step, 20)
            coarse = layers[1](layers[0](x))
            y = vl.sparse_conv(vl.sparse_conv(coarse, weight, onto=lasting), weight, onto=x)
            y.features.sum().backward()
            seen += [weakref.ref(x.sites), weakref.ref(coarse.sites), weakref.ref(x.sites.subm_map(3)._taps.table)]
        del x, coarse, y
        assert not any(reference() is not None for reference in seen)
        assert list(lasting.sites._cache) == [("index",)]
    finally:
        gc.enable()
