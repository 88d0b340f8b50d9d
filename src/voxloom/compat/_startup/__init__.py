"""A folder for `sys.path`, which is never imported as a package."""
