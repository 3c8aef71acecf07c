"""Telling a recipe's fault on a GPU, which a restart would repeat, from a failure of the GPU."""

from unbroken.errors import explain


def explain_device_assert(error: BaseException) -> str | None:
    """None for other errors. An assert surfaces in any later call, so only its text tells."""
    if "device-side assert triggered" not in str(error):  # all CUDA errors say "assertions"
        return None
    return (
        f"{explain(error)}\nA kernel refused its input, such as a label or an index that is out of "
        "range. `unbroken replay` with CUDA_LAUNCH_BLOCKING=1 shows the line."
    )
