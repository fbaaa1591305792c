import psutil
import pytest

from snugllm.memory.probe.machine import parse_cpu_list, probe_machine
from tests.checkpoints import FULL_SIZE
from tests.memory.machines import GIB, plan_on, write_root

V1_UNLIMITED = 9223372036854771712
V2 = {"proc/self/cgroup": "0::/pods/ours"}
V1 = {"proc/self/cgroup": "5:cpu,cpuacct:/pods/ours\n4:memory:/pods/ours\n1:name=systemd:/\n0::/"}


def v2(group, **files):
    return {f"sys/fs/cgroup/{group}/{name.replace('_', '.')}": text for name, text in files.items()}


def v1(group, **files):
    return {f"sys/fs/cgroup/memory/{group}/memory.{name}": text for name, text in files.items()}


LIMITED = {
    "v2": V2 | v2("pods/ours", memory_max=2 * GIB, memory_current=0),
    "v2 parent": V2 | v2("pods/ours", memory_max="max") | v2("pods", memory_max=2 * GIB),
    "v2 both": V2 | v2("pods/ours", memory_max=6 * GIB) | v2("pods", memory_max=2 * GIB),
    "v2 high": V2 | v2("pods/ours", memory_max="max", memory_high=2 * GIB),
    "v2 namespace": {"proc/self/cgroup": "0::/"} | v2(".", memory_max=2 * GIB),
    "v2 outside its namespace": {"proc/self/cgroup": "0::/../x"} | v2(".", memory_max=2 * GIB),
    "v2 without /proc/self/cgroup": v2(".", memory_max=2 * GIB),
    "v2 mounted elsewhere": V2
    | {
        "proc/self/mountinfo": "30 1 0:26 /pods /mnt/c\\040groups rw shared:4 - cgroup2 none rw",
        "mnt/c groups/ours/memory.max": 2 * GIB,
    },
    "v1": V1 | v1("pods/ours", limit_in_bytes=2 * GIB, usage_in_bytes=0),
    "v1 parent": V1
    | v1("pods/ours", limit_in_bytes=V1_UNLIMITED)
    | v1("pods", limit_in_bytes=2 * GIB),
    "v1 container": V1 | v1(".", limit_in_bytes=2 * GIB),
    "v1 hidden parent": V1
    | v1(".", limit_in_bytes=V1_UNLIMITED, stat=f"hierarchical_memory_limit {2 * GIB}"),
}
UNLIMITED = {
    "none": {},
    "v2": V2 | v2("pods/ours", memory_max="max", memory_high="max", memory_current=GIB),
    "v1": V1 | v1("pods/ours", limit_in_bytes=V1_UNLIMITED, usage_in_bytes=GIB),
    "v1, 64 KiB pages": V1 | v1("pods/ours", limit_in_bytes=9223372036854710272),
    "v1, old kernel": V1 | v1("pods/ours", limit_in_bytes=2**64 - 1),
    "v1, -1": V1 | v1("pods/ours", limit_in_bytes=-1),
    "above RAM": V2 | v2("pods/ours", memory_max=1024 * GIB),
    "a sibling's": V2 | v2("pods/theirs", memory_max=GIB),
    "garbage": V2 | v2("pods/ours", memory_max="", memory_stat="x\n1 2 3", cpu_max="?"),
}


@pytest.mark.parametrize("files", LIMITED.values(), ids=LIMITED)
def test_the_smallest_real_limit_is_found(tmp_path, files):
    found = probe_machine(write_root(tmp_path, files))
    assert (found.total_bytes, found.available_bytes, found.in_cgroup) == (2 * GIB, 2 * GIB, True)


@pytest.mark.parametrize("files", UNLIMITED.values(), ids=UNLIMITED)
def test_without_a_limit_it_is_the_available_ram(tmp_path, files):
    found = probe_machine(write_root(tmp_path, files))
    assert (found.total_bytes, found.available_bytes) == (512 * GIB, 500 * GIB)
    assert not found.in_cgroup
    assert found.cpu_quota is None


def test_a_plan_is_held_to_the_cgroup_limit(tmp_path):
    host = probe_machine(write_root(tmp_path, LIMITED["v2 parent"]))
    plan = plan_on(host, FULL_SIZE / "Llama-3.1-8B-Instruct")
    assert (plan.fits, plan.limit_bytes) == (False, 2 * GIB)
    assert "cgroup" in plan.problem


CACHE = int(6.5 * GIB)


@pytest.mark.parametrize(
    "files",
    [
        V2
        | v2(
            "pods/ours",
            memory_max=8 * GIB,
            memory_current=7 * GIB,
            memory_stat=f"anon {GIB // 2}\nfile {CACHE}\ninactive_file {CACHE}",
        ),
        V1
        | v1(
            "pods/ours",
            limit_in_bytes=8 * GIB,
            usage_in_bytes=7 * GIB,
            stat=f"inactive_file 0\ntotal_inactive_file {CACHE}",
        ),
    ],
)
def test_reclaimable_cache_counts_as_free(tmp_path, tiny, files):
    host = probe_machine(write_root(tmp_path, files))
    assert host.available_bytes == 7.5 * GIB
    model = tiny("llama", max_position_embeddings=1 << 16)
    plan = plan_on(host, model, kv_cache_memory_bytes=3 * GIB)
    assert plan.fits
    assert plan.peak_bytes > 3 * GIB


def test_what_siblings_hold_under_a_shared_limit_is_not_ours(tmp_path):
    files = v2("pods/ours", memory_max=4 * GIB) | v2(
        "pods", memory_max=8 * GIB, memory_current=7 * GIB
    )
    found = probe_machine(write_root(tmp_path, V2 | files))
    assert (found.total_bytes, found.available_bytes) == (4 * GIB, GIB)


def test_ram_binds_when_it_is_shorter_than_the_limit(tmp_path):
    found = probe_machine(write_root(tmp_path, LIMITED["v2"], free=GIB))
    assert (found.available_bytes, found.in_cgroup) == (GIB, False)


@pytest.mark.parametrize(
    "files",
    [
        V2 | v2("pods/ours", cpu_max="250000 100000"),
        V2 | v2("pods/ours", cpu_max="max 100000") | v2("pods", cpu_max="125000 50000"),
        V1
        | {
            "proc/self/mountinfo": "1 0 0:1 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
            "2 0 0:2 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct",
            "sys/fs/cgroup/cpu,cpuacct/pods/ours/cpu.cfs_quota_us": 250000,
            "sys/fs/cgroup/cpu,cpuacct/pods/ours/cpu.cfs_period_us": 100000,
            "sys/fs/cgroup/cpu,cpuacct/pods/cpu.cfs_quota_us": -1,
            "sys/fs/cgroup/cpu,cpuacct/pods/cpu.cfs_period_us": 100000,
        },
    ],
)
def test_a_quota_of_two_and_a_half_cpus_gives_two_threads(tmp_path, tiny, files):
    host = probe_machine(write_root(tmp_path, files))
    assert (len(host.cpus), host.cpu_quota) == (64, 2.5)
    assert plan_on(host, tiny()).num_threads == 2
    assert plan_on(host, tiny(), num_threads=7).num_threads == 7
    ranks = plan_on(host, tiny(), tensor_parallel_size=2)
    assert [ranks.backend_settings(rank).num_threads for rank in (0, 1)] == [1, 1]


def test_cores_follow_affinity_siblings_and_nodes(tmp_path):
    files = {
        f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}"
        for cpu in range(16)
    }
    files["sys/devices/system/node/node0/cpulist"] = "0-3,8-11"
    files["sys/devices/system/node/node1/cpulist"] = "4-7,12-15"
    files["sys/devices/system/node/node2/cpulist"] = ""
    files["sys/devices/system/cpu/online"] = "0-15"
    found = probe_machine(write_root(tmp_path, files, cpus="2-5,10,15-127"))
    assert found.cpus == {2, 3, 4, 5, 10, 15}
    assert found.nodes == ((2, 3), (4, 5, 15))


def test_without_proc_psutil_answers(tmp_path):
    found = probe_machine(tmp_path)
    assert found.total_bytes == psutil.virtual_memory().total
    assert 0 < found.available_bytes <= found.total_bytes
    assert 0 < len(found.nodes[0]) <= len(found.cpus)


@pytest.mark.parametrize("text", ["a", "1-", "3-1", "-1", "1,,2", "0-99999999999", "1 2", "٣"])
def test_a_bad_cpu_list_is_refused(text):
    with pytest.raises(ValueError, match="neither a core"):
        parse_cpu_list(text)
