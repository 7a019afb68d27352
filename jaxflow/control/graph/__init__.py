"""Dataflow graphs with TensorFlow's loop and branch nodes, lowered to JAX's control flow."""
