"""What the fork server of processes.py does once, so that each of its processes need not."""

import gc
import importlib
import pkgutil

import unbroken

_LIBRARIES = (
    *("torch._dynamo", "torch._inductor.config", "torch.distributed.fsdp"),
    *("pyarrow.parquet", "PIL.PngImagePlugin", "pytest", "tensorboardX"),
)
# Not those that import Ray, since tests check that some commands do without it.
_PACKAGES = ("api", "cli", "datasets", "evaluation", "parallel", "storage", "training", "worker")

for name in (*_LIBRARIES, "tests.support.processes", "tests.support.runs"):
    importlib.import_module(name)
for package in _PACKAGES:
    folders = [f"{folder}/{package}" for folder in unbroken.__path__]
    for module in pkgutil.walk_packages(folders, f"unbroken.{package}."):
        importlib.import_module(module.name)
gc.freeze()  # or each fork's collector would copy the pages of all these objects
