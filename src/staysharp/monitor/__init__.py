"""Whether adapting helps: the reference, estimates of accuracy, alerts, and what labels show."""
