"""Estimates, verdicts and alerts in a user's words."""

from collections.abc import Sequence

from staysharp.monitor.health import Alert, Estimate

NEGLIGIBLE = 0.01


def class_name(index: int, names: Sequence[str] | None) -> str:
    return names[index] if names else str(index)


def percent(share: Estimate) -> str:
    return f"{share:.1%} ({100 * share.low:.1f} to {100 * share.high:.1f})"


def points(gain: Estimate) -> str:
    value, low, high = (round(100 * each, 1) + 0.0 for each in (gain, gain.low, gain.high))
    return f"{value:+.1f} points" + ("" if low == high else f" ({low:+.1f} to {high:+.1f})")


def verdict(gain: Estimate, evidence: str, *, measured: bool = True, metric: str = "accuracy") -> str:
    """A sentence without its full stop. It is firm only where labels give an interval that leaves out 0."""
    if max(-gain.low, gain.high) < NEGLIGIBLE:
        finding = "Adapting makes next to no difference"
    elif gain.low > 0 or gain.high < 0:
        firm, guarded = ("helps", "help") if gain > 0 else ("does harm", "do harm")
        finding = f"Adapting {firm}" if measured else f"Adapting seems to {guarded}"
    else:
        finding = "It is not clear whether adapting helps"
    return f"{finding}: {points(gain)} of {metric} against the frozen model, {evidence}"


def named(alert: Alert, names: Sequence[str] | None) -> str:
    """Its message, with the name of its class."""
    if alert.class_index is None or not names:
        return alert.message
    return alert.message.replace(f"class {alert.class_index}", f"“{names[alert.class_index]}”", 1)
