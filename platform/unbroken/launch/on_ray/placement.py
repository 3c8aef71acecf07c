"""Keeping workers off the nodes that audits have blamed twice."""

from dataclasses import dataclass

from unbroken.launch.on_ray.capacity import Capacity, Resources
from unbroken.launch.on_ray.relay import node_name
from unbroken.launch.options import WorkerRange
from unbroken.monitoring.events import EventSink, Warned
from unbroken.run.run import RunReader
from unbroken.wording import counted, listed


@dataclass(frozen=True)
class Placement:
    workers: WorkerRange
    avoided: frozenset[str] = frozenset()  # Ray's ids of nodes

    @property
    def label_selector(self) -> dict[str, str] | None:
        ids = ",".join(sorted(self.avoided))
        return {"ray.io/node-id": f"!in({ids})"} if ids else None


def place_workers(
    run: RunReader, workers: WorkerRange, worker: Resources, report: EventSink
) -> Placement:
    """Fewer workers on sound nodes are better than all of them, and give the same bits."""
    import ray

    blamed = run.last_attempt().audits.faulty_nodes()
    faulty = {
        name: node["NodeID"]
        for node in ray.nodes()
        if node["Alive"]
        and (name := node_name(node["NodeManagerHostname"], node["NodeID"])) in blamed
    }
    if not faulty:
        return Placement(workers)
    avoided = frozenset(faulty.values())
    if not (room := Capacity.of_cluster(without=avoided).room_at_most(worker)):
        report(Warned(f"Audits have twice blamed {listed(faulty)}, but there is no other node."))
        return Placement(workers)
    fewer = WorkerRange(*(int(min(count, room)) for count in workers))
    change = "" if fewer == workers else f", on {counted(fewer.most, 'worker')}"
    report(Warned(f"Audits have twice blamed {listed(faulty)}. The run goes on elsewhere{change}."))
    return Placement(fewer, avoided)
