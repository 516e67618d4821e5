"""Runs inside a network namespace that has only loopback; see test_ray.py."""

import fcntl
import socket
import struct
import sys
import threading
import time
from pathlib import Path

import esper
from tests.support import tiny_config

SHAPE = {"n_episodes": 3, "n_envs": 4, "max_epochs": 10}


def raise_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    set_flags, up_and_running = 0x8914, 0x41
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up_and_running))


def local(run_dir):
    esper.train(tiny_config(**SHAPE, hardware={"backend": "ray", "workers": 2}), run_dir=run_dir)


def two_nodes(run_dir):
    from ray.cluster_utils import Cluster

    from esper.simic.workers import ray_actors

    with ray_actors.local_only():
        cluster = Cluster(True, head_node_args={"num_cpus": 1, "include_dashboard": False})
        doomed = cluster.add_node(num_cpus=1)
    run, jobs, put, puts = ray_actors.RayWorker.run, [], ray_actors.ray.put, []

    def run_and_kill_in_round_two(worker, specs):
        jobs.append(len(specs))
        if sum(size > 1 for size in jobs) == 3 and len(specs) > 1:
            threading.Thread(target=cluster.remove_node, args=(doomed, False)).start()
            time.sleep(0.05)
        return run(worker, specs)

    ray_actors.RayWorker.run = run_and_kill_in_round_two
    ray_actors.ray.put = lambda value: puts.append(1) or put(value)
    try:
        hardware = {"backend": "ray", "workers": None, "address": cluster.address}
        esper.train(tiny_config(**SHAPE, hardware=hardware), run_dir=run_dir)
        print("puts:", len(puts))
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    raise_loopback()
    globals()[sys.argv[1]](Path(sys.argv[2]))
