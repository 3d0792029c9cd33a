"""Modules that hold other modules."""
