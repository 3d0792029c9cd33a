"""Exports of one family of classes."""

__all__: list[str] = []
