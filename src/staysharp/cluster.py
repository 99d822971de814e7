"""Starting or joining Ray. Nothing else imports Ray, and this only when it is asked to."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from unittest import mock

from staysharp.errors import OptionError, import_extra


@contextmanager
def joined_ray(address: str | None, cpus: int) -> Iterator[ModuleType]:
    """Join the cluster at `address`, or else start a local Ray with this many `cpus`."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    local = not address or address == "local"  # as Ray reads it
    if local:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system: use the loopback address
    ray = import_extra("ray", "ray")
    try:
        if local:
            # Even with the dashboard and usage statistics off, Ray starts the dashboard's process, which
            # asks cloud metadata services where it is running. It has no setting to leave that out.
            # It would also ask about any TPU that it found.
            with mock.patch("ray._private.node.Node.start_api_server"):
                ray.init(
                    "local",
                    num_cpus=cpus,
                    resources={"TPU": 0},
                    include_dashboard=False,
                    logging_level="error",
                )
        else:
            try:
                ray.init(address, logging_level="error")
            except (ConnectionError, ValueError) as error:
                raise OptionError(f"Cannot join a Ray cluster at {address}: {error}") from error
        yield ray
    finally:
        ray.shutdown()
