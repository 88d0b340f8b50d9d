"""What holds for every native function alike: careless arrays, threads, streams and memory."""

import gc
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.frameworks.cases import CASES
from tests.frameworks.suite import close

pytestmark = pytest.mark.parametrize("name", CASES)
on_each_device = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
OUR_MESSAGE = re.compile(r"[\w.+ ]+: .+\. [A-Z].+", re.S)  # the caller, the cause, the cure


def tensors(case, place):
    variables = [torch.tensor(array, device=place, requires_grad=True) for array in case.variables]
    return variables + [torch.tensor(array, device=place) for array in case.constants]


def with_gradients(case, arrays):
    results, variables = case.call(*arrays), arrays[: len(case.variables)]
    gradients = torch.autograd.grad(results[0].square().sum(), variables) if variables else ()
    return [array.detach() for array in (*results, *gradients)]


def each_replaced(arrays, replace):
    """The arguments, over and over, with one of them swapped for each of its stand-ins."""
    for place, array in enumerate(arrays):
        for stand_in in replace(array):
            yield [*arrays[:place], stand_in, *arrays[place + 1 :]]


def extremes(tensor):
    """The same array with absurd values: in one place, and all over."""
    floats = torch.nan, torch.inf, -torch.inf, 3e38, 1e-44
    for value in floats if tensor.is_floating_point() else (-1, -2, 1000, 2**31 - 1, -(2**31)):
        one = tensor.detach().clone()
        one.view(-1)[1] = value
        yield one.requires_grad_(tensor.requires_grad)
        yield (tensor.detach().sign() * value).requires_grad_(tensor.requires_grad)


def misshapen(tensor):
    return tensor[None], tensor[0], tensor[:0], tensor[:-1], tensor[..., :0], tensor[..., :-1]


@on_each_device
@pytest.mark.parametrize("replace", [extremes, misshapen])
def test_absurd_arrays_get_an_answer_or_a_clear_error_and_do_no_harm(name, place, replace):
    case = CASES[name]
    for arrays in each_replaced(tensors(case, place), replace):
        if name == "prune_add_dense" and arrays[1].shape[1:] != (3,):  # the case itself indexes the coords
            continue
        try:
            with_gradients(case, arrays)
        except (TypeError, ValueError) as error:
            assert OUR_MESSAGE.fullmatch(str(error)), error  # noqa: PT017
    close(case.call(*tensors(case, place))[0].numpy(force=True), case.reference(*case.variables, *case.constants)[0])


@pytest.mark.filterwarnings("ignore:.*prototype")
def test_arrays_that_are_not_plain_and_dense_are_refused(name):
    case = CASES[name]
    masked = each_replaced(case.variables + case.constants, lambda array: [np.ma.masked_equal(array, array.flat[0])])
    others = each_replaced(tensors(case, "cpu"), lambda x: [x.to_sparse(), torch.nested.as_nested_tensor([x, x])])
    for arrays in (*masked, *others):
        with pytest.raises(TypeError, match=r"masked|to_dense|nested"):
            case.call(*arrays)


@on_each_device
def test_arrays_that_start_off_any_alignment(name, place):
    case, arrays = CASES[name], tensors(CASES[name], place)
    shifted = [torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape) for x in arrays]
    assert_close(with_gradients(case, shifted), with_gradients(case, arrays))


@on_each_device
def test_concurrent_calls_give_the_same_bits(name, place):
    case = CASES[name]
    with ThreadPoolExecutor(3) as callers:
        results = list(callers.map(lambda _: with_gradients(case, tensors(case, place)), range(6)))
    assert_close(results, [with_gradients(case, tensors(case, place))] * 6, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_side_stream_needs_no_synchronising(name):
    case, arrays = CASES[name], tensors(CASES[name], "cuda")
    expected = with_gradients(case, arrays)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        blanks = [torch.zeros_like(array) for array in arrays]
        torch.cuda._sleep(20_000_000)  # a kernel on any other stream would overtake the copies
        results = [result.cpu() for result in with_gradients(case, [b.copy_(a) for b, a in zip(blanks, arrays)])]
    assert_close(results, expected, rtol=0, atol=0, check_device=False)


@on_each_device
def test_no_array_waits_for_the_garbage_collector(name, place):
    case = CASES[name]
    with_gradients(case, tensors(case, place))
    gc.freeze()  # so that only what the next call makes is looked at
    gc.disable()
    try:
        with_gradients(case, tensors(case, place))
        torch.ones(1, device=place, requires_grad=True).sum().backward()  # autograd's thread lets go of its last task
        survivors = [value.shape for value in gc.get_objects() if torch.is_tensor(value) and value.numel() > 1]
    finally:
        gc.enable()
        gc.unfreeze()
    assert not survivors
