"""The switches that keep Ray and the cloud clients on loopback. Child processes inherit them."""

import os
import site
from pathlib import Path

USERS_GPUS = os.environ.get("CUDA_VISIBLE_DEVICES")  # from before the tests hide them


def stay_on_this_machine(home, variables=os.environ):
    """Call before anything imports Ray or opens an object store."""
    # Without this file in its home, Ray's dashboard process probes cloud metadata addresses.
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    for name in list(variables):
        if name == "RAY_ADDRESS" or name.startswith(("AWS_", "RAY_AUTH_", "WANDB_", "MLFLOW_")):
            del variables[name]
    variables.update(
        PYTHONUSERBASE=site.getuserbase(),  # else it would move with the home
        HOME=str(home),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",  # `ray start` posts once regardless
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
        NO_ALBUMENTATIONS_UPDATE="1",  # importing it would ask PyPI for a newer version
        WANDB_MODE="offline",
        WANDB_ERROR_REPORTING="false",
        WANDB_BASE_URL="http://127.0.0.1:9",
        MLFLOW_DISABLE_TELEMETRY="true",
        DO_NOT_TRACK="1",
        AWS_EC2_METADATA_DISABLED="true",
        GCE_METADATA_ROOT="127.0.0.1:9",
        AWS_ACCESS_KEY_ID="test",
        AWS_SECRET_ACCESS_KEY="test",
        AWS_DEFAULT_REGION="us-east-1",
    )
    return variables
