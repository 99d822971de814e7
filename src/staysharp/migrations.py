"""From each earlier version of the state file to the next. See `docs/state-format.md`."""

from collections.abc import Callable
from typing import Any

Content = dict[str, Any]


def _from_version_1(content: Content) -> Content:
    """`auto` has one more objective, one learning rate for all tasks, other evidence at reviews, less credit."""
    recipe = content["recipe"]
    if recipe["method"] == "auto":
        recipe["objectives"].append({"part": "Clarity"})
        update = recipe["update"]
        if update["small"] != update["large"]:  # else the optimizer is the caller's own
            update["large"] = update["small"]
        content["now"] |= {"recipe.readout.gains": [], "recipe.readout.lessons.blocks.begun": True}
        content["initial"]["recipe.readout.lessons.blocks.credit"] = 0.0
    return content


MIGRATIONS: dict[int, Callable[[Content], Content]] = {1: _from_version_1}
