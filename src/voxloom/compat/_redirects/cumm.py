"""What `import cumm` finds in a process that has inherited `voxloom.compat.install`."""

from voxloom.compat._aliases import take_over

if __name__ == "cumm":
    take_over(__name__)
