"""Two ranks on Ray in two network namespaces, one of which is cut off in the middle of a request.

    sudo unshare --net python benches/two_hosts.py [MODEL]

It refuses to run where there is a network. The two namespaces can reach only each other.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time

import psutil

from snugllm import LLM, SamplingParams
from snugllm.errors import EngineError

HOSTS = ("10.77.0.1", "10.77.0.2")
CLUSTER = f"{HOSTS[0]}:6379"
TIMEOUT_SECONDS = 20
# Ray's dashboard would look for cloud metadata servers.
RAY = (
    "from unittest import mock; mock.patch('ray._private.node.Node.start_api_server').start();"
    "from ray.scripts.scripts import main; main()"
)


def started(stack, *command):
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True)

    def end():
        for each in (*psutil.Process(process.pid).children(recursive=True), process):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.send_signal(signal.SIGKILL)
        process.wait()

    stack.callback(end)
    return process


def start_cluster(stack):
    """Returns what runs a command on the second host."""
    holder = started(stack, "unshare", "--net", "sleep", "infinity")
    while os.readlink(f"/proc/{holder.pid}/ns/net") == os.readlink("/proc/self/ns/net"):
        time.sleep(0.01)
    there = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
    subprocess.check_call(f"ip link add link0 type veth peer link1 netns {holder.pid}".split())
    scratch = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
    for index, prefix in enumerate(([], there)):
        link = f"link{index}"
        for words in (
            "link set lo up",
            f"addr add {HOSTS[index]}/24 dev {link}",
            f"link set {link} up",
        ):
            subprocess.check_call([*prefix, "ip", *words.split()])
    for index, prefix in enumerate(([], there)):
        flags = ["--block", "--num-cpus=1", f"--node-ip-address={HOSTS[index]}"]
        flags += [f"--object-store-memory={80 << 20}", "--disable-usage-stats"]
        head = ["--head", "--include-dashboard=false", f"--temp-dir={scratch}"]
        flags += [f"--address={CLUSTER}"] if index else head
        started(stack, *prefix, sys.executable, "-c", RAY, "start", *flags)
    return there


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    if any(name != "lo" and stats.isup for name, stats in psutil.net_if_stats().items()):
        sys.exit(__doc__)
    os.environ.update(RAY_ADDRESS=CLUSTER, RAY_USAGE_STATS_ENABLED="0", HF_HUB_OFFLINE="1")
    sizes = {"max_model_len": 2048, "dtype": "float32", "device": "cpu", "num_threads": 1}
    prompt, params = "The capital of France is", SamplingParams(temperature=0, max_tokens=32)
    with LLM(model, weight_cache=False, **sizes) as llm:
        expected = llm.generate(prompt, params, use_tqdm=False)[0].outputs[0].token_ids
    with contextlib.ExitStack() as stack:
        there = start_cluster(stack)
        while socket.socket().connect_ex((HOSTS[0], 6379)):
            time.sleep(0.5)
        ranks = {"distributed_executor_backend": "ray", "tensor_parallel_size": 2}
        import ray

        ray.init(CLUSTER, _node_ip_address=HOSTS[0])
        stack.callback(ray.shutdown)
        while len(ray.nodes()) < 2:
            time.sleep(0.5)
        llm = stack.enter_context(
            LLM(model, distributed_timeout_seconds=TIMEOUT_SECONDS, **ranks, **sizes)
        )
        found = llm.generate(prompt, params, use_tqdm=False)[0].outputs[0].token_ids
        assert found == expected, "two hosts and one differ"
        print("Two hosts give one host's 32 tokens.")
        cut = threading.Timer(
            1, subprocess.check_call, [[*there, "ip", "link", "set", "link1", "down"]]
        )
        cut.start()
        began = time.monotonic() + 1
        try:
            llm.generate(prompt, SamplingParams(max_tokens=2000, ignore_eos=True), use_tqdm=False)
        except EngineError as error:
            print(f"{time.monotonic() - began:.0f} s after the cut: {error}")
        else:
            sys.exit("The request ended although a host was lost.")
        began = time.monotonic()
        llm.close()
        print(f"The engine closed in {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main(*sys.argv[1:])
