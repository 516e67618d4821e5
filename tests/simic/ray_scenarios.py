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

SHAPE = {"n_episodes": 6, "n_envs": 4, "max_epochs": 10}


def raise_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    set_flags, up_and_running = 0x8914, 0x41
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up_and_running))


def local(run_dir):
    esper.train(tiny_config(**SHAPE, hardware={"backend": "ray", "workers": 2}), run_dir=run_dir)


def two_nodes(run_dir):
    import ray
    from ray.cluster_utils import Cluster

    from esper.simic.workers import ray_actors

    with ray_actors.local_only():
        cluster = Cluster(True, head_node_args={"num_cpus": 1, "include_dashboard": False})
        doomed = cluster.add_node(num_cpus=1)
    run, put, jobs_there, puts = ray_actors.RayWorker.run, ray_actors.ray.put, [], []

    def run_and_kill_in_round_two(worker, specs):
        if len(jobs_there) == 2:
            return run(worker, specs)
        on_actor = worker._actor.__ray_call__.remote
        node = ray.get(on_actor(lambda _: ray.get_runtime_context().get_node_id()))
        if node == doomed.node_id and len(specs) > 1:  # a job of one episode is a twin's
            jobs_there.append(specs)
            if len(jobs_there) == 2:
                on_actor(lambda _: time.sleep(600))  # so that the job cannot end before its node
                threading.Timer(0.5, cluster.remove_node, (doomed, False)).start()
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
