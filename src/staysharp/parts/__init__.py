"""The parts that methods are built from. `docs/architecture.md` shows where each acts in a step."""
