"""The thread pool, and the promise that results do not depend on it."""

import itertools
import multiprocessing
import os
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import voxloom as vl
from voxloom.frameworks.torch import openmp
from voxloom.runtime import threads
from voxloom.runtime.threads import parallel


@pytest.fixture(autouse=True)
def restore_threads():
    before = vl.get_num_threads()
    yield
    vl.set_num_threads(before)


def convolve(_=None):
    """The bytes of a convolution, a pool and their gradients, large enough to be split."""
    rng = np.random.default_rng(0)
    coords = torch.from_numpy(rng.permutation(np.argwhere(rng.random((40, 40, 20)) < 0.3)))
    features, weight = (
        torch.from_numpy(rng.standard_normal(shape, np.float32)).requires_grad_()
        for shape in ((len(coords), 24), (3, 3, 3, 24, 40))
    )
    y = vl.sparse_pool(vl.subm_conv(vl.SparseTensor(features, coords), weight), 3, stride=2).features
    return [array.detach().numpy().tobytes() for array in (y, *torch.autograd.grad(y, (features, weight), y))]


@pytest.mark.parametrize("count", [0, 1, 7, 1000])
def test_every_item_runs_once(count):
    vl.set_num_threads(3)
    seen = []
    parallel(lambda start, stop: seen.extend(range(start, stop)), count)
    assert sorted(seen) == list(range(count))


@pytest.mark.parametrize("threads", [2, 3, 16])
def test_ranges_meet_and_none_is_shorter_than_the_grain(threads):
    vl.set_num_threads(threads)
    for count, grain in itertools.product((14, 27, 50, 1001, 10**12), (1, 2, 7)):
        ranges = {}
        parallel(ranges.__setitem__, count, grain=grain)
        starts, stops = zip(*sorted(ranges.items()))
        assert (0, *stops) == (*starts, count) and min(np.subtract(stops, starts)) >= grain


def test_errors_reach_the_caller():
    def fail(start, stop):
        if start <= 50 < stop:
            raise KeyError(50)

    vl.set_num_threads(4)
    with pytest.raises(KeyError):
        parallel(fail, 100)


def test_a_busy_pool_keeps_no_array_alive():
    vl.set_num_threads(2)
    array, released = np.zeros(3), threading.Event()
    reference = weakref.ref(array)
    threads._pool.submit(released.wait)
    try:
        parallel(lambda start, stop, array: None, 100, array)
        del array
        assert reference() is None
    finally:
        released.set()


def test_a_helper_that_was_refused_a_thread_but_runs_later_is_waited_for(monkeypatch):
    vl.set_num_threads(2)
    caller, helping, finished = threading.current_thread(), threading.Event(), []

    def refuse(*task):
        threading.Thread(target=task[0], args=task[1:]).start()
        raise RuntimeError("can't start new thread")

    def kernel(start, stop):
        if threading.current_thread() is not caller:
            helping.set()
            time.sleep(0.1)
        helping.wait(60)
        finished.append(start)

    monkeypatch.setattr(threads._pool, "submit", refuse)
    parallel(kernel, 2)
    assert sorted(finished) == [0, 1]


def test_same_bits_on_any_threads():
    vl.set_num_threads(1)
    alone = convolve()
    vl.set_num_threads(4)
    with ThreadPoolExecutor(3) as callers:
        assert all(result == alone for result in callers.map(convolve, range(3)))


def _child(results):
    torch.set_num_threads(1)  # as DataLoader workers do
    results.send(convolve())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_its_own_pool():
    vl.set_num_threads(2)
    before, (receiver, sender) = convolve(), multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=_child, args=(sender,), daemon=True)
    child.start()
    assert receiver.poll(120) and receiver.recv() == before


@pytest.mark.parametrize("count", [0, -1, 10**6])
def test_bad_thread_counts(count):
    with pytest.raises(ValueError, match=str(count)):
        vl.set_num_threads(count)


def test_a_thread_may_outlive_the_main_one():
    code = """
import threading
from voxloom.runtime.threads import parallel, set_num_threads
set_num_threads(2)
def job():
    threading.main_thread().join()
    sizes = []
    parallel(lambda start, stop: sizes.append(stop - start), 100)
    print(sum(sizes))
threading.Thread(target=job).start()
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "100"


@pytest.mark.skipif(openmp._team_starter(os.getpid()) is None, reason="needs PyTorch's OpenMP, on Linux")
def test_pytorchs_threads_share_the_work_and_report_errors():
    def kernel(start, stop):
        both.wait(60)
        names.add(threading.current_thread().name)
        raise KeyError(start)

    before, both, names = torch.get_num_threads(), threading.Barrier(2), set()
    torch.set_num_threads(2), vl.set_num_threads(2)
    offer = threads.lender.set(openmp.lend)
    try:
        with pytest.raises(KeyError):
            parallel(kernel, 2)
    finally:
        threads.lender.reset(offer), torch.set_num_threads(before)
    assert len(names) == 2 and not any(name.startswith("voxloom") for name in names)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_that_imports_voxloom_only_after_the_fork_leaves_openmp_alone():
    code = """
import os, signal, torch
torch.set_num_threads(2)
torch.ones(1_000_000).exp()
if os.fork() == 0:
    signal.alarm(120)
    from voxloom.frameworks.torch.openmp import lend
    os._exit(7 + lend(print, 2))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "7"


def test_ctrl_c_while_a_thread_starts_lets_python_exit():
    script = """
import threading
from voxloom.runtime import threads

def start_and_interrupt(thread, start=threading.Thread.start):
    start(thread)
    raise KeyboardInterrupt

threads.set_num_threads(2)
threading.Thread.start = start_and_interrupt
threads.parallel(lambda start, stop: None, 100)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=20)
    assert run.stderr.endswith("KeyboardInterrupt\n")
