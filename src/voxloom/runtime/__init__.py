"""What kernels run on: device dispatch, the thread pool, Numba and Triton."""
