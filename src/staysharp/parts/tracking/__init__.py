"""The parts of the default recipe, which predicts with fixed statistics and revises them now and then."""
