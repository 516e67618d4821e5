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

FAR_HOST = """
from tests.support import UsersNet


class Net(UsersNet):
    pass
"""
SHAPE = {"n_episodes": 6, "n_envs": 4, "max_epochs": 10}


def raise_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    set_flags, up_and_running = 0x8914, 0x41
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up_and_running))


def local(run_dir):
    """With a host from a subfolder, which Ray's own processes know nothing of."""
    import ray

    from esper.workers.ray_actors import RayWorker

    def is_in_the_object_store(actor):
        address = actor._worker()._setup.task.train.pixels.data_ptr()
        for line in Path("/proc/self/maps").read_text().splitlines():
            start, end = (int(each, 16) for each in line.split()[0].split("-"))
            if start <= address < end:
                return "plasma" in line

    def look_and_close(worker):
        shared.append(ray.get(worker._actor.__ray_call__.remote(is_in_the_object_store)))
        close(worker)

    close, RayWorker.close, shared = RayWorker.close, look_and_close, []
    folder = run_dir.with_name("ideas")
    folder.mkdir()
    (folder / "far_host.py").write_text(FAR_HOST)
    sys.path.append(str(folder))
    hardware, task = {"backend": "ray", "workers": 2}, {"host": {"_target_": "far_host.Net"}}
    esper.train(tiny_config(**SHAPE, hardware=hardware, task=task), run_dir=run_dir)
    print("shared:", shared)


def two_nodes(run_dir):
    import ray
    from ray.cluster_utils import Cluster

    from esper.workers import ray_actors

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
