"""The Ray form of the launcher: reach a cluster, fit the workers to it, and start them."""

import contextlib
import pickle
from collections.abc import Iterator

import cloudpickle

from unbroken.determinism.numerics import numerics
from unbroken.determinism.randomness import CPU
from unbroken.errors import InputError
from unbroken.launch.on_ray.capacity import Capacity, Resources, check_this_machine, embedded_cpus
from unbroken.launch.on_ray.connection import connect, will_embed
from unbroken.launch.on_ray.driver import JobDriver
from unbroken.launch.on_ray.placement import place_workers
from unbroken.launch.on_ray.pool import ActorPool
from unbroken.launch.on_ray.supervisor import Supervisor
from unbroken.launch.on_ray.trainer import BackgroundTrainer
from unbroken.launch.options import LaunchOptions, WorkerRange
from unbroken.launch.signals import StopFlag
from unbroken.launch.tasks import MapTasks, StartWorker
from unbroken.launch.worker_limit import how_to_grow, most_workers
from unbroken.monitoring.events import FAULTY_NODE, PREEMPTED, EventSink, Info, Outcome, Warned
from unbroken.recipes.setup import Setup
from unbroken.run.run import RunReader
from unbroken.run.stall_notice import stall_notice
from unbroken.settings.config import Config
from unbroken.worker.job import Job, TrainingFunction


class RayLauncher:
    def __init__(self, options: LaunchOptions, keeps_workers: bool = False) -> None:
        self.options = options
        self._trainer = BackgroundTrainer(keeps_workers)
        self._kept_ray = contextlib.ExitStack()

    def train(
        self,
        function: TrainingFunction,
        job: Job,
        config: Config,
        report: EventSink,
        stop_flag: StopFlag,
    ) -> Outcome:
        """By default, on a worker for each microbatch, or as many as the cluster can hold."""
        settings, asked = config.settings, self.options.workers
        most = most_workers(job, config)
        workers = asked and WorkerRange(*(min(count, most) for count in asked))
        if asked and workers != asked:
            limit = f"The run has microbatches={most}, and more workers cannot help"
            advice = how_to_grow(job, config, asked.most)
            report(Warned(f"{limit}. Starting {workers}, not {asked}. {advice}"))
        self.require_gpus(workers)
        if will_embed(self.options.address):
            _try_the_data(job, config)
        with self.connected(workers, settings.threads, report) as (capacity, resources):
            if workers is None:
                count = int(min(most, capacity.room_at_most(resources)))
                workers = WorkerRange(count, count)
            if workers.most > 1 and 0 < resources.get("GPU", 0) < 1:
                raise InputError(
                    "The workers of one run cannot share a GPU: NCCL does not allow it."
                )
            run, trainer = RunReader(job.location), self._trainer
            with stall_notice(run.folder, job.ticket) as publish:
                supervisor = Supervisor(settings.hang_timeout, report, publish)
                while True:  # a run starts again without a node that is preempted or faulty
                    placement = place_workers(run, workers, resources, report)
                    driver = JobDriver(
                        function, job, trainer, placement, resources, supervisor, report, stop_flag
                    )
                    outcome = driver.run(self.options.max_failures)
                    is_elastic = workers.least < workers.most
                    is_preempted = is_elastic and outcome.reason == PREEMPTED.reason
                    if not (is_preempted or outcome.reason == FAULTY_NODE.reason):
                        return outcome
                    if stop := stop_flag():
                        return Outcome.stopped(stop, outcome.step)
                    if is_preempted:
                        report(Info(f"A node is being taken away. Step {outcome.step} is saved."))

    @contextlib.contextmanager
    def pool(self, start: StartWorker, report: EventSink, threads: int) -> Iterator[MapTasks]:
        """By default, as many workers start as the cluster has room for now."""
        try:
            pickled = cloudpickle.dumps(start)
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            raise InputError(
                f"The data or the function cannot be sent to workers: {error}. Pass a class, which "
                "each worker builds for itself, or local=True."
            ) from None
        self.require_gpus(workers := self.options.workers)
        with contextlib.ExitStack() as own_ray:
            owner = self._kept_ray if self._trainer.keeps_workers else own_ray
            capacity, resources = owner.enter_context(self.connected(workers, threads, report))
            if reason := capacity.why_waiting(1, resources):
                report(Info(reason))
            count = workers.most if workers else max(capacity.room_now(resources), 1)
            with contextlib.closing(ActorPool(pickled, count, resources, report)) as pool:
                yield pool.map

    def close(self) -> None:
        self._trainer.close(waits=True)
        self._kept_ray.close()

    def require_gpus(self, workers: WorkerRange | None) -> None:
        """Refuse what an embedded Ray could not give, before any time is spent."""
        if will_embed(self.options.address):
            check_this_machine(workers.least if workers else 1, self.options.hardware)

    @contextlib.contextmanager
    def connected(
        self, workers: WorkerRange | None, threads: int, report: EventSink
    ) -> Iterator[tuple[Capacity, Resources]]:
        """A cluster that can hold the workers, and what each gets. Nested calls share one Ray."""
        least, most = workers or (1, 1)
        hardware = self.options.hardware
        cpus = embedded_cpus(most * (hardware.cpus or threads))
        with connect(self.options.address, cpus, report):
            capacity = Capacity.of_cluster()
            resources = capacity.worker_resources(hardware, threads)
            capacity.require(least, resources)
            yield capacity, resources


def _try_the_data(job: Job, config: Config) -> None:
    """Find bad data before Ray starts. Deterministic mode would only import torch's compiler."""
    with numerics(config.settings.model_copy(update={"deterministic": False}), CPU):
        Setup(job.recipe.load(), config, CPU)
