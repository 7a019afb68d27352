"""Every op against TensorFlow: as recorded and, where it is installed, live on other inputs."""

from pathlib import Path

import jax
import numpy as np
import pytest

from jaxflow.control import import_graph_def
from jaxflow.control.graph.tensorflow.reading import read_graph_def
from jaxflow.control.graph.tensorflow.table import OPS

with np.load(Path(__file__).parent / "recorded/ops.npz") as archive:
    RECORDED = dict(archive)
NAMES = [key.removesuffix("/graph") for key in RECORDED if key.endswith("/graph")]


def assert_matches(contents, inputs, expected):
    names = [f"out{n}" for n in range(len(expected))]
    function = import_graph_def(contents, [f"in{n}" for n in range(len(inputs))], names)
    nodes = {node.name: node for node in function.graph.operations}
    for name, actual, wanted in zip(names, function(*inputs), expected, strict=True):
        culprit = f"{name}, from {nodes[name].inputs[0].operation}"
        if wanted.dtype.kind in "fc":
            rtol = min(np.finfo(wanted.dtype).eps * 200, 2e-3)
            np.testing.assert_allclose(actual, wanted, rtol, rtol / 4, err_msg=culprit, strict=True)
        else:
            np.testing.assert_array_equal(actual, wanted, err_msg=culprit, strict=True)


@pytest.mark.parametrize("name", NAMES)
def test_recorded(name):
    inputs, outputs = (
        [value for key, value in RECORDED.items() if key.startswith(f"{name}/{role}")]
        for role in ("in", "out")
    )
    assert_matches(RECORDED[f"{name}/graph"].tobytes(), inputs, outputs)


def test_a_frozen_guard_fails_only_when_it_should():
    function = import_graph_def(RECORDED["frozen/graph"].tobytes(), ["in0", "in1"], ["out0"])
    x = np.full(5, 2e3, np.float32)
    assert function(x, 3)[0].tolist() == [1998] * 5
    with pytest.raises(Exception, match="too large"):
        jax.block_until_ready(function(x, 4))


def test_every_op_has_a_case():
    graphs = [read_graph_def(RECORDED[f"{name}/graph"].tobytes()) for name in NAMES]
    bodies = [function.node_def for graph in graphs for function in graph.library.function]
    seen = {node.op for nodes in [*(graph.node for graph in graphs), *bodies] for node in nodes}
    assert sorted(set(OPS) - seen) == []


@pytest.mark.filterwarnings("ignore:::tensorflow")
@pytest.mark.parametrize("name", NAMES)
def test_live(name):
    pytest.importorskip("tensorflow")
    from tensorflow_cases import cases, run

    for seed in 1, 2:
        function, inputs, version_2 = cases(seed)[name]
        contents, outputs = run(function, inputs, version_2)
        assert_matches(contents, inputs, outputs)
