"""Answers to the names that users bring from tf.data and Grain."""

_METHODS = {
    "as_numpy_iterator": "Iterate the dataset itself; jax.device_get turns an element into NumPy.",
    "cardinality": "Use len(ds).",
    "concatenate": "Use jaxflow.data.concatenate([a, b]).",
    "interleave": "Use jaxflow.data.mix, or give from_npy or from_csv a list of files.",
    "padded_batch": "Use pad(length) and then batch, or pack.",
    "prefetch": "Leave it out: reading ahead is automatic.",
    "reduce": "Use jaxflow.control.fold(step, carry, ds).",
    "seed": "Pass the seed to shuffle or random_map.",
    "to_iter_dataset": "Leave it out: iterate the dataset itself.",
    "window": "Use sliding_window or forecast_windows.",
    "zip": "Use jaxflow.data.zip(a, b).",
}
_FUNCTIONS = {
    "AUTOTUNE": "Leave it out: maps are vectorised, and reading ahead is automatic.",
    "from_generator": "Use from_iterable.",
    "from_tensor_slices": "Use from_arrays.",
    "sample_from_datasets": "Use mix.",
}


def no_method(name: str) -> AttributeError:
    return AttributeError(f"A Dataset has no attribute {name!r}. {_METHODS.get(name, '')}".strip())


def no_function(name: str) -> AttributeError:
    return AttributeError(f"jaxflow.data has no {name!r}. {_FUNCTIONS.get(name, '')}".strip())
