"""The limits of imitated machines, and the plans that obey them."""

import mmap
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch

import layerwise
from layerwise import MemoryBudgetError
from layerwise.backend import device_memory
from layerwise.system import host, limits, linux

from ..helpers import regression

MIB, GIB = 2**20, 2**30
NO_V1_LIMIT = 9223372036854771712
DISK = "1 0 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
V1 = "2 1 0:2 {} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
V2 = "3 1 0:3 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw\n"
WIDE = [2048, 2048, 2048, 8]  # 32 MiB of weights, 96 of state and 32 of best weights.


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Imitates a Linux with 8 GiB available, of which the process holds 100 MiB."""
    root = tmp_path.resolve()
    monkeypatch.setattr(linux, "_ROOT", root)
    monkeypatch.setattr(limits, "_IS_LINUX", True)
    monkeypatch.setattr(limits, "_VAR_TMP", root / "var/tmp")
    monkeypatch.setattr(limits, "_file_systems", limits._file_systems.__wrapped__)
    monkeypatch.setattr(limits, "_process", limits._process.__wrapped__)
    monkeypatch.setattr(tempfile, "tempdir", str(root / "tmp"))
    fake = mock.Mock(RLIMIT_DATA="-d", RLIMIT_AS="-v", RLIM_INFINITY=-1)
    monkeypatch.setitem(sys.modules, "psutil", fake)
    memory = SimpleNamespace(rss=107 * MIB, shared=7 * MIB, vms=2 * GIB, data=GIB)
    fake.Process().memory_info.return_value = memory
    usual = {
        "proc/meminfo": "CommitLimit: 3072 kB\nCommitted_AS: 1024 kB\n",
        "proc/self/mountinfo": DISK,
        "tmp/file": "",
    }

    def set_up(files=(), available=8 * GIB, ulimits=(), mounts=()):
        for name, content in (usual | dict(files)).items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"{content}\n")
        fake.virtual_memory().available = available
        fake.Process().rlimit = lambda flag: (dict(ulimits).get(flag, -1), -1)
        fake.disk_partitions.return_value = [
            SimpleNamespace(mountpoint=str(root / point), fstype=kind)
            for point, kind in [("", "ext4"), *mounts]
        ]
        return root

    return set_up


MACHINES = {
    "no limit": ({}, 8 * GIB),
    "no overcommit": ({"proc/sys/vm/overcommit_memory": 2}, 2 * MIB),
    "a mount point with a space": (
        {
            "proc/self/mountinfo": DISK + V2.replace("/sys/fs/cgroup", r"/my\040cgroups"),
            "proc/self/cgroup": "0::/",
            "my cgroups/memory.max": GIB,
        },
        924 * MIB,
    ),
    "Slurm, version 2": (
        {
            "proc/self/mountinfo": DISK + V2,
            "proc/self/cgroup": "0::/slurm/job_7/step_0",
            "sys/fs/cgroup/slurm/job_7/step_0/memory.max": "max",
            "sys/fs/cgroup/slurm/job_7/memory.max": 4 * GIB,
            "sys/fs/cgroup/slurm/job_7/memory.current": 3 * GIB,
            "sys/fs/cgroup/slurm/job_7/memory.stat": f"active_file {GIB}\ninactive_file {GIB}",
            "sys/fs/cgroup/slurm/job_8/memory.max": MIB,
        },
        3 * GIB,
    ),
    "Slurm, version 1 beside 2": (
        {
            "proc/self/mountinfo": DISK + V2 + V1.format("/"),
            "proc/self/cgroup": "5:cpu:/other\n4:memory:/job_7/step_0\n0::/",
            "sys/fs/cgroup/memory/other/memory.limit_in_bytes": MIB,
            "sys/fs/cgroup/memory/job_7/step_0/memory.limit_in_bytes": NO_V1_LIMIT,
            "sys/fs/cgroup/memory/job_7/memory.limit_in_bytes": 4 * GIB,
            "sys/fs/cgroup/memory/job_7/memory.usage_in_bytes": 3 * GIB,
            "sys/fs/cgroup/memory/job_7/memory.stat": f"active_file 0\ntotal_active_file {GIB}",
        },
        2 * GIB,
    ),
    "a container under a limit that it cannot see": (
        {
            "proc/self/mountinfo": DISK + V1.format("/docker/abc"),
            "proc/self/cgroup": "4:memory:/docker/abc",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": NO_V1_LIMIT,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": GIB,
            "sys/fs/cgroup/memory/memory.stat": f"hierarchical_memory_limit {2 * GIB}",
        },
        GIB,
    ),
    "a container that is throttled, and tells no usage": (
        {
            "proc/self/mountinfo": DISK + V2,
            "proc/self/cgroup": "0::/",
            "sys/fs/cgroup/memory.max": 2 * GIB,
            "sys/fs/cgroup/memory.high": GIB,
        },
        924 * MIB,
    ),
}


@pytest.mark.parametrize(("files", "free"), MACHINES.values(), ids=MACHINES)
def test_the_least_of_all_limits_is_free(machine, files, free):
    machine(files)
    assert limits.free_bytes() == free


@pytest.mark.parametrize(
    ("ulimits", "free"),
    [({"-d": 3 * GIB}, 2 * GIB), ({"-d": 3 * GIB, "-v": 3 * GIB}, GIB), ({"-d": MIB}, 0)],
)
def test_a_ulimit_leaves_what_the_process_does_not_use_yet(machine, ulimits, free):
    machine(ulimits=ulimits)
    assert limits.free_bytes() == free


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_psutil_agrees_with_proc():
    with open("/proc/self/statm") as statm:
        _, resident, shared, *_ = map(int, statm.read().split())
    assert abs(limits.anonymous_bytes() - (resident - shared) * mmap.PAGESIZE) < 8 * MIB
    with open("/proc/self/mounts") as mounts:
        kinds = {point: kind for _, point, kind, *_ in map(str.split, mounts)}
    assert limits.is_in_memory(Path("/dev/shm")) or kinds.get("/dev/shm") != "tmpfs"


@pytest.mark.parametrize(("fields", "used"), [({"rss": 5}, 5), ({"rss": 5, "private": 3}, 3)])
def test_other_systems_have_only_their_available_memory_as_a_limit(monkeypatch, fields, used):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * MIB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: SimpleNamespace(**fields))
    monkeypatch.setattr(limits, "_IS_LINUX", False)
    assert (limits.free_bytes(), limits.anonymous_bytes()) == (100 * MIB, used)
    assert 0 < layerwise.Regressor(WIDE, device="cpu").plan().peak_bytes <= 100 * MIB


def test_windows_is_charged_once_for_a_mapping():
    with mock.patch.object(sys, "platform", "win32"), mock.patch.object(mmap, "mmap") as mapping:
        host.map_memory(8)
    mapping.assert_called_once_with(-1, 8, access=mmap.ACCESS_WRITE)


@pytest.mark.parametrize(
    ("mounts", "folder"),
    [
        ([("t", "tmpfs")], "tmp"),
        ([("tmp", "tmpfs")], "var/tmp"),
        ([("tmp", "tmpfs"), ("var", "tmpfs")], "tmp"),
        ([("tmp", "tmpfs"), ("tmp", "xfs")], "tmp"),
    ],
)
def test_the_default_scratch_folder_is_on_a_disk_if_one_is_at_hand(machine, mounts, folder):
    root = machine({"var/tmp/file": ""}, mounts=mounts)
    assert limits.scratch_folder(None) == root / folder
    assert limits.scratch_folder(None, root / "mine") == root / "mine"


def test_files_on_a_ram_disk_count_as_memory(machine):
    root = machine({"ram disk/file": ""}, available=120 * MIB, mounts=[("ram disk", "tmpfs")])
    folder = root / "ram disk"
    net = layerwise.Regressor(WIDE, device="cpu")
    assert net.plan(momentum=0.9).scratch_bytes > 120 * MIB
    with pytest.raises(MemoryBudgetError, match="choose a scratch_dir on a disk") as caught:
        net.plan(momentum=0.9, scratch_dir=folder)
    assert 160 * MIB < caught.value.needed_bytes < 200 * MIB


def test_under_ulimit_v_the_plan_splits_the_batch_as_files_would_not_help(machine):
    net, options = layerwise.Regressor(WIDE, device="cpu"), {"momentum": 0.9, "batch_size": 8192}
    machine(ulimits={"-v": 2 * GIB + 300 * MIB})
    plan = net.plan(**options)
    assert plan.peak_bytes + plan.scratch_bytes <= 300 * MIB
    machine(ulimits={"-v": 2 * GIB + 120 * MIB})
    with pytest.raises(MemoryBudgetError, match="Raise ulimit -v"):
        net.plan(**options)


def planned_in_one_memory(card, free, options):
    card.capacity = 60 * MIB
    with (
        mock.patch.object(device_memory, "uses_host_memory", lambda device: True),
        mock.patch.object(limits, "free_bytes", lambda: free),
    ):
        plan = layerwise.Regressor(WIDE, device="card").plan(momentum=0.9, **options)
    return plan.peak_bytes + plan.host_bytes, plan.scratch_bytes


def test_a_device_and_a_host_with_one_memory_share_it(on_card):
    assert on_card(planned_in_one_memory, GIB, {})[1] == 0
    for options in {}, {"offload": "cpu"}:
        assert on_card(planned_in_one_memory, 170 * MIB, options)[0] <= 170 * MIB
    with pytest.raises(MemoryBudgetError, match="have one memory"):
        on_card(planned_in_one_memory, 90 * MIB, {"offload": "cpu"})


@pytest.mark.parametrize(("on_host", "free"), [(100, 120), (1000, 470)])
def test_a_macs_gpu_has_no_more_than_the_host_has_free(monkeypatch, on_host, free):
    monkeypatch.setattr(limits, "free_bytes", lambda: on_host)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 500)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 30)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 50)
    assert device_memory.free_bytes(torch.device("mps")) == free


@pytest.mark.parametrize(("share", "free"), [(1.0, 820), (0.5, 470)])
def test_a_card_has_no_more_than_the_processs_share(monkeypatch, share, free):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (800, 1000))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 30)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 50)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device: share)
    assert device_memory.free_bytes(torch.device("cuda", 0)) == free


def updates_under_ulimit_d(room):
    import resource

    warnings.simplefilter("ignore", layerwise.TrainingWarning)
    options = {"epochs": 1, "momentum": 0.9, "compile": False, "prefetch": False}
    layerwise.Regressor([6, 3], device="cpu").finetune(regression(), **options)  # Imports.
    with open("/proc/self/status") as status:
        used = next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmData"))
    resource.setrlimit(resource.RLIMIT_DATA, (used + room, used + room))
    net = layerwise.Regressor(WIDE, device="cpu")
    peak = net.plan(**options).peak_bytes
    return peak, len(net.finetune(regression(32, 2048, 8), **options).history)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's rlimits")
def test_a_run_fits_a_real_ulimit(processes):
    with ProcessPoolExecutor(1, processes) as pool:
        peak, epochs = pool.submit(updates_under_ulimit_d, 140 * MIB).result()
    assert peak <= 140 * MIB
    assert epochs == 1
