"""Box kernels for the CPU."""
