"""Work that divides into independent tasks, such as batches to sample or shards to write."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from unbroken.monitoring.events import EventSink

# Takes a task. The result must not depend on the process, or on the tasks that it did before.
DoTask = Callable[[Any], Any]
# Entered once in each process of a pool, to build what the tasks need, such as a model.
StartWorker = Callable[[torch.device, EventSink], AbstractContextManager[DoTask]]
# Shares tasks among a pool's processes, and yields the results in the order of the tasks.
MapTasks = Callable[[Sequence[Any]], Iterator[Any]]
