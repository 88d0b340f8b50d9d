"""Lets `python -m voxloom` stand for the `voxloom` command."""

from voxloom.cli import main

if __name__ == "__main__":
    main()
