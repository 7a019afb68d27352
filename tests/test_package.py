"""The package as a whole: its layers, its import, and how it looks in a notebook."""

import ast
import graphlib
import html
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import across_cpus, cpus, needs_what_it_uses

import jaxflow as jf

PACKAGE = Path(jf.__file__).parent
# A module is in the first layer that it matches, and may import only that layer and later ones.
LAYERS = [
    r"jaxflow$",
    r"jaxflow\.control($|\.graph\.tensorflow)",
    r"jaxflow\.control\.graph",
    r"jaxflow\.control\.",
    r"jaxflow\.data($|\._)",
    r"jaxflow\.data\.devices",
    r"jaxflow\.data\.read",
    r"jaxflow\.data\.ops",
    r"jaxflow\.data\.host",
    r"jaxflow\.data\.handles",
    r"jaxflow\.data\.core",
    r"jaxflow\._loop",
    r"jaxflow\._programs",
    r"jaxflow\.",
]


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


MODULES = {module_name(path): ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")}


def imported(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def layer(name):
    return next(number for number, pattern in enumerate(LAYERS) if re.match(pattern, name))


def test_imports_point_one_way_and_use_public_jax():
    for name, tree in MODULES.items():
        for target in imported(ast.walk(tree)):
            assert not target.startswith("jax._"), name
            assert target not in MODULES or layer(target) >= layer(name), (name, target)
    graph = {name: set(imported(tree.body)) & MODULES.keys() for name, tree in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


@pytest.mark.parametrize(
    "reader",
    ["base", "indexed", "streams", "host", "host_indexed", "storing", "places", "reaching"],
)
def test_the_readers_name_no_verb(reader):
    targets = imported(ast.walk(MODULES[f"jaxflow.data.read.{reader}"]))
    assert not [target for target in targets if target.startswith("jaxflow.data.ops")]


def test_importing_loads_no_extra_starts_no_backend_and_changes_no_setting():
    program = """if True:
        import sys, jax
        settings = dict(jax.config.values)
        import jaxflow as jf
        assert not [name for name in sys.modules if name.startswith("jaxflow.data")]
        jf.data.range, jf.control.run
        extras = {"duckdb", "orbax", "tensorboard", "optax", "matplotlib", "pandas", "tqdm"}
        assert not extras & set(sys.modules)
        assert all(jax.config.values[name] == value for name, value in settings.items())
        jax.config.update("jax_num_cpu_devices", 3)  # raises once a backend has started
        assert len(jax.devices("cpu")) == 3"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_accelerator_tests_call_every_public_function_and_verb():
    """By name, in a marked test or in the contract suite, all of whose verbs are marked."""
    tests = Path(__file__).parent
    code = [(tests / name).read_text("utf-8") for name in ("contract.py", "pipelines.py")]
    for path in tests.glob("test_*.py"):
        for node in ast.parse(path.read_text("utf-8")).body:
            text = ast.unparse(node)
            if re.match(r"pytestmark = .*accelerator", text):
                code.append(path.read_text("utf-8"))
            elif re.search(r"^@.*accelerator", text, re.MULTILINE):
                code.append(text)
    used = set(re.findall(r"\w+(?=[(.\[])|(?<=\.)\w+", "\n".join(code)))
    names = [*jf.data.__all__, *jf.control.__all__, *vars(jf.data.Dataset)]
    public = {name for name in names if name[0].islower()} - {"tree_flatten", "tree_unflatten"}
    # DuckDB reads these on the host, and they are then arrays like any others.
    tables = {"from_csv", "from_parquet", "from_table", "vocabulary"}
    assert sorted(public - tables - used) == []


def test_a_dataset_displays_its_stages_without_reading():
    reads = []

    class Source(list):
        def __getitem__(self, index):
            reads.append(index)
            return {"<b>": np.zeros(250, np.float32)}

    rows = jf.data.from_source(Source(range(2000))).named("<script>")
    ds = rows.batch(8).filter(lambda x: x["<b>"].any()).repeat().distribute()
    lines = [re.split(r"  +", line.strip()) for line in repr(ds).splitlines()[1:]]
    assert lines == [
        ["from_source()", "2,000", "{'<b>': float32[250]}", "2.0 MB in all", "indexed, host"],
        [
            "named(name='<script>')",
            "2,000",
            "{'<b>': float32[250]}",
            "1.0 kB each",
            "indexed, host",
        ],
        ["batch(size=8)", "250", "{'<b>': float32[8, 250]}", "8.0 kB each", "indexed, host"],
        ["filter(<lambda>)", "unknown", "{'<b>': float32[8, 250]}", "8.0 kB each", "stream, host"],
        ["repeat()", "endless", "{'<b>': float32[8, 250]}", "8.0 kB each", "stream, host"],
    ]
    cells = re.findall(r"<td[^>]*>([^<]*)</td>", ds._repr_html_())
    assert list(map(html.unescape, cells)) == [cell for line in lines for cell in line]
    assert reads == [0]


def test_a_display_says_what_each_device_holds():
    ds = jf.data.from_arrays(np.ones((125, 8))).distribute(across_cpus(8))
    assert "4.0 kB on each of 8 devices" in repr(ds)


def test_a_display_says_which_input_each_stage_is_in():
    numbers = jf.data.range(4)
    joined = jf.data.concatenate([numbers.take(1), jf.data.from_arrays(np.arange(3))])
    ds = jf.data.zip(numbers, joined).batch(2)
    stages = [re.split(r"  +", line.strip())[0] for line in repr(ds).splitlines()[1:]]
    assert stages == [
        "[0] range(length=4)",
        "[1] [0] range(length=4)",
        "[1] [0] take(n=1)",
        "[1] [1] from_arrays()",
        "[1] concatenate()",
        "zip()",
        "batch(size=2)",
    ]
    shards = jf.data.MultiDeviceIterator(ds, cpus(2))
    assert repr(shards).splitlines()[1:] == repr(ds).splitlines()[1:]
    assert "2 shards of 2 x (int32[2], int32[2])" in shards._repr_html_()


def test_states_and_results_display():
    shards = jf.data.MultiDeviceIterator(jf.data.range(9), cpus(2))
    state = shards.get_next_from_shard(shards.init(), 1, 1)[1]
    assert repr(state) == "<ShardState: next elements [0, 3], incarnation 1>"
    for it in iter(jf.data.range(9)), iter(jf.data.range(9).filter(jnp.isreal)):
        next(it), next(it)
        assert repr(it) == "<Iterator: 2 consumed>"
    ds = jf.data.range(3000)
    result = jf.control.run(
        lambda n, x: (n, {"<i>": x / 2, "v": jnp.ones(2)}), 0, ds, progress=False
    )
    assert repr(result.state) == "<State: 3,000 consumed>"
    assert re.search(r"&lt;i&gt;.*>0<.*>1499.5<", result._repr_html_())
    assert repr(ds.filter(jnp.isreal).init()) == "<StreamState: 0 consumed, holding 20 bytes>"
    shown = []
    jax.jit(lambda ds, state: shown.extend([repr(ds), repr(state)]))(ds, ds.init())
    assert "Tracer" in shown[1]


@pytest.mark.parametrize(
    ("habit", "error", "remedy"),
    [
        (lambda ds: ds.prefetch(2), AttributeError, "automatic"),
        (lambda ds: ds.nonsense, AttributeError, "no attribute 'nonsense'.$"),
        (lambda ds: jf.data.from_tensor_slices, AttributeError, "Use from_arrays"),
        (lambda ds: jf.from_arrays, AttributeError, r"in jaxflow\.data"),
        (lambda ds: ds.flat_map(lambda _: ds), TypeError, "returned a Dataset"),
        (lambda ds: jf.control.fold(jnp.add, 0, iter(ds)), TypeError, "the dataset itself"),
    ],
)
def test_a_habit_from_another_library_gets_its_remedy(habit, error, remedy):
    with pytest.raises(error, match=remedy):
        habit(jf.data.range(3))


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", sorted(PACKAGE.parent.glob("notebooks/*.ipynb")), ids=lambda path: path.stem
)
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning")
def test_a_notebook_runs(path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    pytest.importorskip("ipykernel")
    text = path.read_text("utf-8")
    assert len(text) < 300_000
    assert not re.search(r"/(home|tmp|root|work|Users)/", re.sub(r'"image/png": "[^"]*"', "", text))
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    notebook = nbformat.reads(text, 4)
    needs_what_it_uses("\n".join(x.source for x in notebook.cells if x.cell_type == "code"))
    nbclient.execute(notebook, cwd=path.parent, timeout=240)
    outputs = [x.get("data", {}) for cell in notebook.cells for x in cell.get("outputs", [])]
    assert any("image/png" in output for output in outputs)
