"""Reads frozen TensorFlow graphs, without TensorFlow."""
