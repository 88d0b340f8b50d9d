import pytest

from voxloom.runtime import cores

NESTED = {"cpu.max": "max 100000", "pod/cpu.max": "150000 100000", "pod/app/cpu.max": "400000 100000"}
DOCKER = {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/pod/app", NESTED, [4, 1.5]),
        ("0::/", {"cpu.max": "200000 100000"}, [2]),
        ("5:memory:/docker/1\n4:cpu,cpuacct:/docker/1", DOCKER, [0.5]),
        ("4:cpu,cpuacct:/", DOCKER | {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, []),
        (None, {}, []),
    ],
)
def test_quotas_of_control_groups(tmp_path, membership, files, quotas):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert list(cores.cpu_quotas(tmp_path)) == quotas


@pytest.mark.parametrize(("quotas", "expected"), [([], 64), ([4, 1.5], 2), ([0.2], 1), ([100], 64)])
def test_the_tightest_limit_counts(monkeypatch, quotas, expected):
    monkeypatch.setattr(cores.os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(cores, "cpu_quotas", lambda _: quotas)
    assert cores.usable_cores() == expected
