"""Box kernels for CUDA."""
