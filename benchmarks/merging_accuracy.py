"""Print how many scans `register_many` places rightly from random frames: `python -m benchmarks.merging_accuracy`."""

import argparse
from collections.abc import Iterator

import numpy as np

import voxloom as vl
from benchmarks.suites.merging import open3d_multiway, real_sites, right
from tests.registration import sites
from tests.registration.sites import Site
from voxloom.synthetic.street import drive, make_street, sweep


def cases() -> Iterator[tuple[str, Site, float | None, int]]:
    """Each with a voxel size for Open3D, unless all pairs would be too many, and how often to scramble it."""
    for name, site, voxel in real_sites():
        yield name, site, voxel, 5
    street, poses = make_street(0), drive(20, 6)
    scans = [sweep(street, pose, seed=number)[0] for number, pose in enumerate(poses)]
    yield "20 generated sweeps, 6 m apart", Site(scans, poses), None, 1
    yield "50 generated patches of ground", sites.dunes(10, 5), None, 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-peers", action="store_true", help="leave out Open3D")
    args = parser.parse_args()
    print(
        "| Scans | Open3D: right | voxloom: right | Placed but wrong | Worst error | Pairs tried |"
        + "\n"
        + "|---" * 6
        + "|"
    )
    for name, whole, voxel, repeats in cases():
        count, ours, theirs, wrong, worst, tried = len(whole.scans), 0, 0, 0, np.zeros(2), 0
        for seed in range(repeats):
            order = np.random.default_rng(seed).permutation(count)
            site = Site([whole.scans[at] for at in order], whole.poses[order]).scrambled(seed)
            result = vl.register_many(site.scans)
            good = right(site, result.poses)
            ours, wrong = ours + (good & result.placed).sum(), wrong + (~good & result.placed).sum()
            worst = np.maximum(worst, np.array(site.errors(result.poses))[:, result.placed].max(1))
            tried = max(tried, len(result.edges))
            if voxel and not seed and not args.no_peers:
                theirs += right(site, open3d_multiway(site.scans, voxel)).sum()
        peer, error = (
            f"{theirs} of {count}" if theirs else "not run",
            f"{worst[0] * 1e3:.0f} mm, {worst[1]:.2f}°",
        )
        pairs = f"{tried} of {count * (count - 1) // 2:,}"
        print(f"| {name} | {peer} | {ours} of {count * repeats} | {wrong} | {error} | {pairs} |", flush=True)


if __name__ == "__main__":
    main()
