"""Stands in for the compiled modules beneath OpenPCDet, each under its own name.

OpenPCDet's Python allocates most results and passes them in to be filled, along with sizes, which are ignored.
"""
