"""Check a device's back end against voxloom's CPU kernels. The exit status is 1 if any case fails."""

import argparse
import sys
from importlib import import_module


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m voxloom.conformance", description=__doc__)
    parser.add_argument("device", help="a PyTorch device, such as mlu or cuda:1")
    parser.add_argument("--dtype", default="float32", help="of the features: float32, float64, float16 or bfloat16")
    parser.add_argument("--match", default="", help="run only the cases whose names contain this text")
    parser.add_argument(
        "--import", dest="modules", action="append", default=[], help="a module that sets up the device"
    )
    args = parser.parse_args()
    from voxloom.conformance import check_device

    try:
        for module in args.modules:
            import_module(module)
        report = check_device(args.device, dtype=args.dtype, match=args.match)
    except (ImportError, ValueError) as error:
        parser.error(str(error))
    print(report)
    return 1 if report.failures else 0


if __name__ == "__main__":
    sys.exit(main())
