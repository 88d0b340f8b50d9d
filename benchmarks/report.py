"""Write docs/performance.md and its chart from the saved rows: `python -m benchmarks.report`."""

import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import Row, Timing

FOLDER = Path(__file__).parent
DOCS = FOLDER.parent / "docs"
DEVICES = {"cpu": "CPU", "cuda": "GPU"}
TITLES = {"dropins": "Drop-ins", "neighbors": "Neighbours", "pointnet": "PointNet++", "startup": "Start-up"}


def load(device: str) -> tuple[dict[str, list[Row]], list[dict]]:
    """Each suite's rows, and the settings of the runs."""
    suites, settings = {}, []
    for path in sorted(FOLDER.glob(f"results/*-{device}.json")):
        run = json.loads(path.read_text())
        rows = [row for rows in run.pop("rows").values() for row in rows]
        for row in rows:
            row.update(ours=Timing(**row["ours"]), peers={who: Timing(**t) for who, t in row["peers"].items()})
        name = path.stem.rpartition("-")[0].removesuffix("_cuda")
        suites[TITLES.get(name, name.capitalize())] = [Row(**row) for row in rows]
        settings.append(run)
    return suites, settings


def _ms(timing: Timing) -> str:
    digits = 0 if timing.median >= 100 else 1 if timing.median >= 10 else 2 if timing.median >= 0.5 else 3
    return f"{timing.median:,.{digits}f}" + (f" ± {timing.spread:,.{digits}f}" if timing.spread else "")


def _line(row: Row) -> str:
    goal = f"{row.target:g}×" if row.target else f"{row.limit:g} ms" if row.limit else ""
    verdict = goal if row.met else f"**{goal}, missed**"
    if not row.peers:
        return f"| {row.name} | {_ms(row.ours)} | | | {verdict} | {row.ours.peak:,.0f} |"
    who, peer = min(row.peers.items(), key=lambda item: item[1].median)
    memory = f"{row.ours.peak:,.0f} / {peer.peak:,.0f}"
    return f"| {row.name} | {_ms(row.ours)} | {who} {_ms(peer)} | {row.speedup:.2f}× | {verdict} | {memory} |"


def section(device: str) -> list[str]:
    suites, settings = load(device)
    hardware = " or ".join(sorted({f"{run['hardware']}, on {run['scenes']} scenes" for run in settings}))
    versions = sorted({f"{name} {version}" for run in settings for name, version in run["versions"].items()})
    lines = [f"## {DEVICES[device]}", "", f"{hardware}. Versions: {', '.join(versions)}.", ""]
    for suite, rows in suites.items():
        lines += [f"### {suite} ({DEVICES[device]})", ""]
        lines += ["| Workload | voxloom, ms | Fastest peer, ms | Speed-up | Target | Peak MiB, ours / peer |"]
        lines += ["|---|--:|--:|--:|--:|--:|", *map(_line, rows), ""]
    return lines


def chart() -> Figure:
    """Every comparison as a dot, by family: left of the line, a peer is faster."""
    figure = Figure(figsize=(9, 3), layout="constrained")
    for axes, (device, title) in zip(figure.subplots(1, 2), DEVICES.items()):
        for suite, rows in reversed(load(device)[0].items()):
            speedups = [row.speedup for row in rows if row.speedup]
            colors = ["tab:blue" if speedup >= 1 else "tab:red" for speedup in speedups]
            axes.scatter(speedups, [suite] * len(speedups), c=colors, alpha=0.6, linewidths=0)
        axes.axvline(1, color="gray")
        axes.set(title=title, xscale="log", xlabel="speed-up over the fastest peer, a dot per workload")
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.margins(y=0.15)
    return figure


def main() -> None:
    lines = [(FOLDER / "method.md").read_text(), *section("cpu"), *section("cuda")]
    (DOCS / "performance.md").write_text("\n".join(lines))
    chart().savefig(DOCS / "images" / "performance.png", dpi=110)


if __name__ == "__main__":
    main()
