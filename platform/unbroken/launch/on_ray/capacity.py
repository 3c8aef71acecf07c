"""The resources that a cluster has or can grow to, and why workers do not fit into them."""

import math
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import yaml

from unbroken.errors import InputError
from unbroken.launch.on_ray import private
from unbroken.launch.options import Hardware
from unbroken.wording import counted

Resources = dict[str, float]

_TYPE = "accelerator_type:"
_TYPE_SHARE = 0.001  # the amount of an accelerator-type resource that Ray itself requests


@dataclass(frozen=True)
class Capacity:
    nodes: list[Resources]  # alive now
    at_most: list[tuple[Resources, float]] | None  # (node type, largest count), or None if unknown

    @classmethod
    def of_cluster(cls, without: Collection[str] = ()) -> Self:
        """`without` are the ids of nodes to leave out."""
        import ray

        alive = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in without]
        nodes = [node["Resources"] for node in alive]
        if node_types := _launcher_node_types():
            return cls(nodes, node_types + [(n, 1) for n in nodes if private.HEAD_NODE in n])
        if any(node["Labels"].get("ray.io/node-group") for node in alive):
            return cls(nodes, None)  # KubeRay may add nodes, but does not say how many
        return cls(nodes, [(node, 1) for node in nodes])

    def worker_resources(self, hardware: Hardware, threads: int) -> Resources:
        """By default a CPU per thread, and a GPU if the cluster has any or can get them."""
        kinds = [*self.nodes, *(node for node, _ in self.at_most or ())]
        has_gpus = hardware.accelerator_type or any(node.get("GPU") for node in kinds)
        resources = {
            "CPU": hardware.cpus or threads,
            "GPU": float(bool(has_gpus)) if hardware.gpus is None else hardware.gpus,
            f"{_TYPE}{hardware.accelerator_type}": _TYPE_SHARE if hardware.accelerator_type else 0,
        }
        return {name: amount for name, amount in resources.items() if amount}

    def room_now(self, worker: Resources) -> int:
        return sum(_fits(node, worker) for node in self.nodes)

    def room_at_most(self, worker: Resources) -> float:
        if self.at_most is None:
            return math.inf
        grown = sum(
            _fits(node, worker) * count for node, count in self.at_most if _fits(node, worker)
        )
        return max(grown, self.room_now(worker))

    def require(self, count: int, worker: Resources) -> None:
        """Refuse workers that the cluster could not hold even at its largest."""
        room = self.room_at_most(worker)
        if room >= count:
            return
        assert self.at_most is not None
        lacks = []
        for name, amount in worker.items():
            total = sum(node[name] * number for node, number in self.at_most if node.get(name))
            if name.startswith(_TYPE) and not total:
                lacks.append(f"no {name.removeprefix(_TYPE)}")
            elif total < count * amount:
                lacks.append(f"{total:g} {name} of the {count * amount:g} needed")
        cause = f"It has {' and '.join(lacks)}." if lacks else "Its nodes are too small."
        raise InputError(
            f"The cluster can never run {describe_workers(count, worker)}: "
            f"there is room for {room:g}. {cause}"
        )

    def why_too_small(self, count: int, worker: Resources) -> str | None:
        if (room := self.room_now(worker)) >= count:
            return None
        awaited = "the autoscaler" if self.room_at_most(worker) >= count else "nodes to return"
        return (
            f"Waiting for {awaited}: there is room for {room} of {describe_workers(count, worker)}."
        )

    def why_waiting(self, count: int, worker: Resources) -> str | None:
        """Why the workers cannot start now, or None. Call it before they hold any resources."""
        if sum(_fits(free, worker) for free in private.free_resources_by_node()) >= count:
            return None
        wanted = describe_workers(count, worker)
        busy = f"Waiting for other work on the cluster to make room for {wanted}."
        return self.why_too_small(count, worker) or busy


def describe_workers(count: int, worker: Resources) -> str:
    parts = [
        name.removeprefix(_TYPE) if name.startswith(_TYPE) else f"{amount:g} {name}"
        for name, amount in worker.items()
    ]
    each = " each" if count > 1 else ""
    return f"{counted(count, 'worker')} ({', '.join(parts)}{each})"


def _fits(node: Resources, worker: Resources) -> int:
    """How many such workers fit on the node."""

    def how_many(have: float, want: float) -> int:
        # A worker's fraction of a GPU cannot be split across two devices.
        return int(have) * int(1 / want + 1e-9) if want < 1 <= have else int(have / want + 1e-9)

    return min(how_many(node.get(name, 0), amount) for name, amount in worker.items())


def _launcher_node_types() -> list[tuple[Resources, float]]:
    """The worker nodes that the autoscaler may add, from the file `ray up` leaves on the head."""
    path = Path.home() / "ray_bootstrap_config.yaml"
    config: dict[str, Any] = yaml.safe_load(path.read_text()) if path.exists() else {}
    limit = config.get("max_workers", math.inf)
    return [
        (node_type.get("resources", {}), min(node_type.get("max_workers", limit), limit))
        for name, node_type in config.get("available_node_types", {}).items()
        if name != config.get("head_node_type")
    ]


def embedded_cpus(needed: float) -> int:
    """The CPUs for an embedded Ray to declare: enough for the workers, even on fewer cores."""
    return max(os.cpu_count() or 1, math.ceil(needed))


def check_this_machine(workers: int, hardware: Hardware) -> None:
    """Refuse what an embedded Ray could not give, before it is started."""
    gpus = torch.cuda.device_count()
    wanted = hardware.gpus
    if wanted is None:
        wanted = 1 if gpus or hardware.accelerator_type else 0
    if workers * wanted > gpus:
        hint = "Fewer workers give the same bits" if gpus else "--gpus-per-worker 0 uses the CPU"
        raise InputError(f"That takes {workers * wanted:g} GPU, and there are {gpus} here. {hint}.")
