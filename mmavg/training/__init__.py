"""The engine that every trainer calls."""
