import pytest

from twostroke import host_memory

VERSION_2 = {
    "proc/self/cgroup": "0::/pod/job\n",
    "cgroup/pod/job/memory.max": "max",
    "cgroup/pod/job/memory.current": "100",
    "cgroup/pod/job/memory.stat": "active_file 0\ninactive_file 0\n",
    "cgroup/pod/memory.max": "5000",
    "cgroup/pod/memory.current": "3000",
    "cgroup/pod/memory.stat": "anon 2300\nactive_file 300\ninactive_file 400\n",
}
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/hidden/from/the/container\n1:cpu:/\n0::/\n",
    "cgroup/memory/memory.limit_in_bytes": "5000",
    "cgroup/memory/memory.usage_in_bytes": "3000",
    "cgroup/memory/memory.stat": "total_active_file 300\ntotal_inactive_file 400\n",
}
NO_SWAP = {"cgroup/pod/memory.swap.max": "0", "cgroup/pod/memory.swap.current": "0"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [({}, 101 * 1024), (VERSION_2, 2700 + 1024), (VERSION_2 | NO_SWAP, 2700), (VERSION_1, 2700 + 1024)],
)
def test_available_memory_is_the_least_that_any_limit_leaves(files, expected, tmp_path, monkeypatch):
    machine = {"proc/meminfo": "MemAvailable: 100 kB\nSwapFree: 1 kB\n", "proc/self/cgroup": "0::/\n"}
    for name, text in (machine | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host_memory, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(host_memory, "_CGROUP", tmp_path / "cgroup")
    assert host_memory.available_memory() == expected
    assert (host_memory.memory_limit() == 5000) == bool(files)
