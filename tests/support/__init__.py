"""Models, runs and references that the tests share."""
