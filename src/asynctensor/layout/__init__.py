"""Shapes, strides, dim order and view arithmetic, as pure functions."""
