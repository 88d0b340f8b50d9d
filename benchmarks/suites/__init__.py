"""A module of workloads per operator family."""
