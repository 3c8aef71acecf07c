"""Owning a folder as the command that `status` names and that `unbroken stop` can end."""

from contextlib import AbstractContextManager

from unbroken.launch.on_ray.private import submitted_job_id
from unbroken.launch.signals import StopFlag
from unbroken.run.ownership import own
from unbroken.storage.folder import Folder


def own_until_stopped(folder: Folder, stop_flag: StopFlag) -> AbstractContextManager[str]:
    return own(folder, stop_flag.request, submitted_job_id())
