"""Exports of one family of operators."""

__all__: list[str] = []
