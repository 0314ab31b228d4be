"""The public classes, and the checks that keep bad input away from the engine."""
