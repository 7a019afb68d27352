"""Small graphs for every op, run by real TensorFlow. Running this file records them."""

import inspect
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

v1, raw = tf.compat.v1, tf.raw_ops

ANY_FLOAT = """Abs Asinh Atan Ceil Cos Cosh Elu Erf Erfc Exp Expm1 Floor Inv IsFinite IsInf IsNan
    Neg OnesLike Reciprocal Relu Relu6 Rint Round Selu Sigmoid Sign Sin Sinh Softmax LogSoftmax
    Softplus Softsign Square StopGradient Snapshot Tan Tanh ZerosLike L2Loss Acos Acosh Asin Atanh
    Digamma Erfinv Lgamma Log Log1p Rsqrt Sqrt"""
ANY_INTEGER = "Abs Invert Neg Relu Relu6 Round Sign Square ZerosLike"
ANY_COMPLEX = "Angle ComplexAbs Conj Imag Real Exp"
TWO_NUMBERS = """Add AddV2 Sub Mul Div FloorDiv FloorMod Mod TruncateDiv TruncateMod Maximum Minimum
    SquaredDifference Less LessEqual Greater GreaterEqual Equal NotEqual"""
TWO_FLOATS = "Atan2 DivNoNan MulNoNan Pow RealDiv Xdivy Xlog1py Xlogy"
TWO_INTEGERS = "BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift"
REDUCTIONS = "Sum Mean Prod Max Min"


def each(names, *extra, **attributes):
    """Applies raw ops, whose inputs can only be passed by name."""

    def call(name, inputs):
        function = getattr(raw, name)
        parameters = inspect.signature(function).parameters
        return function(**dict(zip(parameters, (*inputs, *extra), strict=False)), **attributes)

    return lambda *inputs: [call(name, inputs) for name in names.split()]


def slices(x):
    return [
        *(x[1], x[-1, 1:], x[..., ::-1], x[:, None, -2], x[None, ..., None, 1:3], x[::2, ::-2, 9:]),
        *(x[2:0:-1, -9:9], x[1, 2, 3], x[..., 0], x[-9::-1], tf.slice(x, [1, 0, 2], [2, -1, 1])),
        tf.strided_slice(x, [1], [0], [1], begin_mask=1, shrink_axis_mask=1),
    ]


def traced_slices(x, i):
    return [
        *(x[i], x[:, -i], x[i, 1:3], x[i : i + 2, ..., None], x[..., i - 1 : i + 2 : 2]),
        *(x[i, i + 1, ::-1], tf.slice(x, [0, i, 1], [-1, 2, 2])),
        *(x[:, i * 2 : 2 * (i + 1)], x[2 - i : 4 - i], tf.range(i, i + 4, 2)),
    ]


def gathers(x, i):
    return [
        *(tf.gather(x, i), tf.gather(x, i[0, 0], axis=-1), raw.Gather(params=x, indices=i[0])),
        *(raw.GatherV2(params=x, indices=i, axis=n, batch_dims=1) for n in (1, 2)),
        raw.GatherV2(params=x, indices=i, axis=1, batch_dims=-1),
        *(tf.gather_nd(x, i), tf.gather_nd(x, i[..., None]), tf.gather_nd(x, i[:, :0])),
        tf.scatter_nd(i, x[:, 0], [3, 4, 5]),
        tf.tensor_scatter_nd_update(x, i[:1], x[:1, 0] * 2),
        *(tf.tensor_scatter_nd_add(x, i, x[:, 0]), tf.tensor_scatter_nd_sub(x, i, x[:, 0])),
        tf.math.unsorted_segment_sum(x, i[:, 0] - 1, 4),
        tf.reverse_sequence(x, i[:, 0] + 2, seq_axis=2),
        tf.reverse_sequence(tf.transpose(x), i[:, 1], seq_axis=0, batch_axis=2),
        *(
            tf.one_hot(i - 1, 3),
            tf.one_hot(i, 2, 5, -1, axis=1),
            tf.one_hot(tf.cast(i, "uint8"), 300),
        ),
    ]


def shapes(x):
    size = raw.Shape(input=x)
    return [
        *(size, raw.Size(input=x), raw.Rank(input=x), *tf.shape_n([x, x[0]])),
        *(tf.reshape(x, [size[0] * size[1], -1]), tf.fill(size[1:], x[0, 0, 0]), tf.range(size[2])),
        *(
            tf.range(0.5, 2.0, 0.3),
            tf.range(size[2], -3, -2),
            raw.LinSpace(start=1.0, stop=2.0, num=4),
        ),
        *(tf.squeeze(x[:1, :, :1]), tf.squeeze(x[:1, :, :1], [-1]), tf.expand_dims(x, -2)),
        *(tf.transpose(x, [1, 2, 0]), tf.tile(x, [1, 2, 1]), tf.broadcast_to(x[0, 0], size)),
        *(tf.concat([x, x[:, :1]], -2), raw.Concat(concat_dim=0, values=[x, x])),
        *(tf.stack([x, -x], -1), *tf.unstack(x, axis=1), *tf.split(x, 2, 1)),
        *(*tf.split(x, [1, -1, 0], -1), tf.reverse(x, [0, -1]), *tf.identity_n([x, size])),
        *(
            tf.pad(x, [[0, 1], [2, 0], [1, 1]], mode)
            for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")
        ),
        tf.pad(x, [[0, 1], [2, 0], [1, 1]], constant_values=7.0),
        *(tf.linalg.band_part(x, 1, -1), tf.broadcast_dynamic_shape(size, [4, 1])),
        *(tf.ensure_shape(x, [None, 4, 5]), tf.math.invert_permutation([2, 0, 1])),
        *(*raw.ListDiff(x=tf.range(5), y=size), v1.placeholder_with_default(x, None)),
        tf.zeros([tf.cast(tf.math.ceil(tf.cast(size[2], "float32") / 2), "int32")]),
    ]


def products(x):
    z = tf.complex(x, x[0, 0])
    return [
        *(tf.matmul(x[0], x[1], transpose_a=True), tf.matmul(x[0], x[1], transpose_b=True)),
        *(tf.matmul(x, x[:1], adjoint_b=True), raw.BatchMatMul(x=z, y=z, adj_x=True)),
        tf.matmul(z, z[0], adjoint_b=True),
        raw.BatchMatMulV3(x=x, y=x, Tout="float32", adj_y=True),
        *(tf.einsum("aij,akj->ik", x, x), tf.tensordot(x, x, [[1], [1]]), tf.linalg.adjoint(z)),
        *(tf.nn.bias_add(x, x[0, 0]), tf.nn.bias_add(x, x[0, :, 0], "NCHW")),
        raw.BiasAddV1(value=x, bias=x[0, 0]),
    ]


def others(x):
    keep, directions = x > 0, [(False, True), (True, False), (True, True)]
    return [
        *(raw.Select(condition=keep[:, 0, 0], x=x, y=-x), raw.Select(condition=keep, x=x, y=-x)),
        *(tf.where(keep[0, 0], x, 1.0), tf.nn.leaky_relu(x), tf.nn.leaky_relu(x, 1.5)),
        *(tf.reduce_all(keep, 1), tf.reduce_any(keep), ~keep, keep & keep[0], keep | keep[0]),
        *(tf.add_n([x, x, -x]), raw.ClipByValue(t=x, clip_value_min=-1.0, clip_value_max=0.5)),
        *(tf.cast(x, dtype) for dtype in ("int32", "bool", "float16", "complex64", "int8")),
        *(tf.cast(tf.complex(0.0, x), dtype) for dtype in ("float32", "bool")),
        *(tf.argmax(x, 1, "int32"), tf.argmin(x, -1, "int32"), *tf.math.top_k(x, 2)),
        *(raw.EuclideanNorm(input=x, axis=[0]), tf.debugging.check_numerics(x, "x")),
        *(f(x, -1, *flags) for f in (tf.cumsum, tf.math.cumprod) for flags in directions),
        raw.Equal(x=x, y=x[..., :2], incompatible_shape_error=False),
        *(tf.reduce_max(x[:0], 0), tf.reduce_sum(x, []), tf.constant(1.5, "float16", [3])),
    ]


def rest(x, i):
    logits, holed = x[0], tf.where(x > 2, np.nan, x)
    return [
        *(tf.eye(tf.shape(x)[0]), tf.linalg.trace(x), tf.linalg.diag_part(x, k=-1)),
        *(tf.linalg.diag(x[0], k=1), tf.linalg.diag(x[0], k=-1, num_cols=7, padding_value=2.0)),
        *(tf.linalg.set_diag(x, x[..., 0], k=1), tf.roll(x, [i[0], -7, 1], [0, -1, 0])),
        *raw.SoftmaxCrossEntropyWithLogits(features=logits, labels=tf.nn.softmax(x[1])),
        *raw.SparseSoftmaxCrossEntropyWithLogits(features=logits[:3], labels=i),
        *(tf.math.unsorted_segment_max(x, i - 1, 3), tf.math.unsorted_segment_min(x, i, 4)),
        tf.tensor_scatter_nd_max(x, i[:, None], -x),
        tf.tensor_scatter_nd_min(x, i[:, None], -x),
        *(tf.argmax(holed, -1, "int32"), tf.argmin(holed, -1, "int32")),
        *(tf.reshape(x[:0], [0, -1]), tf.squeeze(x[:1], [0, -3])),
    ]


def no_trips(x):
    def step(t, total):
        rows = x[t], x[0], tf.gather(x, t), tf.gather_nd(x, [t]), tf.slice(x, [t, 0], [1, -1])[0]
        return t + 1, total + tf.reduce_sum(rows)

    return tf.while_loop(lambda t, _: t < tf.shape(x)[0], step, (0, 1.0))


def frozen(x, i):
    """Freezing turns If, Case and While into version 1 nodes, with control inputs on Merges."""

    def step(t, y):
        tf.debugging.assert_less(y, 1e3, message="too large")
        return t + 1, tf.switch_case(t - 1, [lambda: y * 2, lambda: y + x, lambda: -y])

    tf.debugging.assert_non_negative(i)
    shape = tf.cond(i > 0, lambda: tf.shape(x), lambda: tf.shape(-x))
    return tf.while_loop(lambda t, _: t < i, step, (0, tf.ones(shape)))[1]


def pieces(x):
    return tf.TensorArray("float32", 2).split(x[0], [2, 2]).concat()


def wide(i, x):
    def step(n, total):
        return n + 1, total * 1000 + n

    power = tf.while_loop(lambda n, _: n < 5, step, (tf.constant(0, "int64"), i))[1]
    return [power, x + 1e-12, x * 1e300, tf.argmax(x), tf.shape(x, "int64")[0] * 2**40, i**13]


def recurrent(x, lengths):
    """Batch and time come from the input's shape, and conditions guard the steps and the writes."""
    steps = tf.shape(x)[0]
    rows = tf.TensorArray("float32", steps).unstack(x)

    def step(t, h, outputs, evens):
        def advance():
            return tf.where((t < lengths)[:, None], tf.tanh(h + rows.read(t)), h)

        with tf.control_dependencies([tf.Assert(t < steps, ["past the end", t])]):
            h = tf.cond(t < tf.reduce_max(lengths), advance, lambda: h)
        evens = tf.cond(tf.equal(t % 2, 0), lambda: evens.write(t // 2, h[:1]), lambda: evens)
        return t + 1, h, outputs.write(t, h), evens

    empty = (
        tf.TensorArray("float32", steps, clear_after_read=False),
        tf.TensorArray("float32", (steps + 1) // 2),
    )
    start = 0, tf.zeros(tf.shape(x)[1:]), *empty
    loose = tf.TensorShape([]), tf.TensorShape(None), tf.TensorShape(None), tf.TensorShape(None)
    _, h, outputs, evens = tf.while_loop(lambda t, *_: t < steps, step, start, loose)
    return [h, outputs.stack(), outputs.gather([2, 0]), outputs.size(), evens.stack()]


def nested(x, i):
    def inner(row):
        return tf.scan(lambda total, y: total * 0.5 + tf.foldr(tf.add, y), row, 0.0, reverse=True)

    @tf.function
    def called(y):
        values, indices = tf.math.top_k(y, 2)
        return values + tf.split(y, [3, 2], -1)[1], indices

    choices = [lambda n=n: x * n for n in range(5)]
    pairs = [(i > 5, lambda: x), (i > 0, lambda: -x)]
    return [
        *(tf.map_fn(inner, x), *called(x), tf.case(pairs, default=lambda: x * x)),
        *(tf.switch_case(index, choices) for index in (i, i + 2, -i, i * 9)),
        tf.while_loop(
            lambda y: tf.reduce_sum(y) < 1e4, lambda y: [y * y + 1], [x], maximum_iterations=i
        )[0],
    ]


def lists(x):
    array = tf.TensorArray("float32", 3, clear_after_read=False).unstack(x)
    joined, shape = array.concat(), tf.shape(x)[1:]
    empty = raw.TensorListReserve(element_shape=shape, num_elements=5, element_dtype="float32")
    rows = raw.TensorListScatterIntoExistingList(input_handle=empty, tensor=x, indices=[4, 0, 1])
    some = raw.TensorListGather(
        input_handle=rows, indices=[1, 2, 4], element_shape=shape, element_dtype="float32"
    )
    size = raw.TensorArraySizeV3(handle=array.handle, flow_in=array.flow)
    with (
        tf.control_dependencies([joined, size]),
        tf.control_dependencies([array.close(), tf.no_op()]),
    ):
        joined = tf.identity(joined)
    return [joined, some, size, raw.TensorListLength(input_handle=rows)]


def convolutions(x, w):
    nchw, first = tf.transpose(x, [0, 3, 1, 2]), {"data_format": "NCHW"}
    pads, ones, steps = [0, 0, 1, 2, 3, 0, 0, 0], [1, 1, 1, 1], [1, 2, 3, 1]
    layouts = [
        {"strides": steps, "padding": "SAME"},
        {"strides": [1, 2, 2, 1], "padding": "VALID"},
        {"strides": ones, "padding": "SAME", "dilations": [1, 2, 3, 1]},
        {"strides": steps, "padding": "EXPLICIT", "explicit_paddings": pads},
    ]
    plain = [raw.Conv2D(input=x, filter=w, **layout) for layout in layouts]
    even = [layouts[1], layouts[0] | {"strides": [1, 2, 2, 1]}, layouts[3] | {"strides": ones}]
    deep = [raw.DepthwiseConv2dNative(input=x, filter=w, **layout) for layout in even]
    back = {"input_sizes": tf.shape(x), "filter": w}
    return [
        *plain,
        *deep,
        *(
            raw.Conv2DBackpropInput(out_backprop=y, **back, **each)
            for y, each in zip(plain, layouts, strict=True)
        ),
        raw.Conv2DBackpropInput(input_sizes=[7, 9], filter=w, out_backprop=plain[0], **layouts[0]),
        raw.DepthwiseConv2dNativeBackpropInput(out_backprop=deep[1], **back, **even[1]),
        raw.Conv2D(input=x, filter=w[:, :, :2], strides=ones, padding="SAME"),
        # TensorFlow's own kernels take this format only on a GPU, so XLA computes these.
        *compiled(
            lambda: [
                y := raw.Conv2D(
                    input=nchw, filter=w, strides=[1, 1, 2, 3], padding="SAME", **first
                ),
                raw.DepthwiseConv2dNative(
                    input=nchw,
                    filter=w,
                    strides=ones,
                    padding="VALID",
                    dilations=[1, 1, 2, 2],
                    **first,
                ),
                raw.Conv2DBackpropInput(
                    input_sizes=[2, 4, 7, 9],
                    filter=w,
                    out_backprop=y,
                    strides=[1, 1, 2, 3],
                    padding="SAME",
                    **first,
                ),
                raw.MaxPool(
                    input=nchw, ksize=[1, 1, 3, 2], strides=[1, 1, 2, 3], padding="SAME", **first
                ),
                raw.AvgPool(
                    value=nchw, ksize=[1, 1, 3, 2], strides=[1, 1, 2, 3], padding="SAME", **first
                ),
            ]
        ),
    ]


def compiled(function):
    return tf.function(function, jit_compile=True, autograph=False)()


def images(x, w):
    window, channel = {"ksize": [1, 3, 2, 1], "strides": [1, 2, 3, 1]}, w[0, 0, :, 0]
    statistics = {"scale": channel, "offset": -channel, "mean": channel * 2, "variance": channel**2}
    sizes, modes = (
        [(3, 20), (14, 4), (1, 1), (5, 17)],
        [{}, {"align_corners": True}, {"half_pixel_centers": True}],
    )
    blocks = tf.space_to_batch_nd(x, [2, 3], [[1, 2], [3, 0]])
    return [
        *(raw.MaxPool(input=-tf.abs(x), **window, padding=p) for p in ("SAME", "VALID")),
        *(raw.AvgPool(value=x, **window, padding=p) for p in ("SAME", "VALID")),
        raw.MaxPool(
            input=-tf.abs(x),
            **window,
            padding="EXPLICIT",
            explicit_paddings=[0, 0, 2, 1, 0, 1, 0, 0],
        ),
        raw.MaxPool(
            input=tf.cast(x * 9, "int32"), ksize=[1, 1, 1, 2], strides=[1, 1, 1, 2], padding="VALID"
        ),
        raw.MaxPoolV2(input=x, **window, padding="SAME"),
        *(
            f(x=x, **statistics, is_training=False)[0]
            for f in (raw.FusedBatchNorm, raw.FusedBatchNormV2)
        ),
        *raw.FusedBatchNormV3(
            x=tf.transpose(x, [0, 3, 1, 2]),
            **statistics,
            epsilon=0.1,
            is_training=False,
            data_format="NCHW",
        )[:3],
        *(
            f(images=x, size=size, **mode)
            for f in (raw.ResizeBilinear, raw.ResizeNearestNeighbor)
            for size in sizes
            for mode in modes
        ),
        raw.ResizeBilinear(images=tf.cast(tf.abs(x) * 9, "uint8"), size=[4, 4]),
        *(
            blocks,
            tf.batch_to_space(blocks, [3, 2], [[0, 4], [1, 1]]),
            tf.space_to_batch_nd(x, [4], [[0, 1]]),
        ),
        tf.scatter_nd([[1], [1], [3]], x[0, 0, :3] > 0, [5, 4]),
    ]


def cells(x, w):
    state = {"cs_prev": x[1, :, :2] * 3, "h_prev": x[2, :, :2]}
    weights = state | {"w": w, "wci": w[0, :2], "wcf": w[1, :2], "wco": w[2, :2], "b": w[3]}
    settings = [
        {},
        {"use_peephole": True, "cell_clip": 0.4, "forget_bias": 2.0},
        {"cell_clip": -1.0},
    ]
    short = raw.BlockLSTM(seq_len_max=2, x=x, **weights)
    return [
        *(raw.LSTMBlockCell(x=x[0], **weights, **each) for each in settings),
        *(raw.BlockLSTM(seq_len_max=3, x=x, **weights, **each) for each in settings),
        *(short.cs, short.h, raw.BlockLSTMV2(seq_len_max=3, x=x, **weights, use_peephole=True)),
        raw.GRUBlockCell(
            x=x[0], h_prev=x[1, :, :2], w_ru=w[:, :4], w_c=w[:, 4:6], b_ru=w[0, :4], b_c=w[1, :2]
        ),
    ]


def any_shapes(*values):
    return [tf.TensorShape(None)] * len(values)


def appended(goes_on, write, x, **options):
    """A loop that doubles `x`, and writes to a list that starts empty."""
    start = 0, x, tf.TensorArray("float32", 0, dynamic_size=True, clear_after_read=False)
    body = lambda t, y, items: (t + 1, y * 2, write(t, y, items))  # noqa: E731
    return tf.while_loop(
        lambda t, y, _: goes_on(t, y), body, start, tuple(any_shapes(*start)), **options
    )[2]


def is_small(_, y):
    return tf.reduce_sum(tf.abs(y)) < 3000


def each_step(t, y, items):
    return items.write(t, y)


def decoders(x):
    """The graph bounds each of these lists."""

    def sometimes(t, y, items):
        return tf.cond(tf.reduce_max(y) > 9, lambda: items.write(items.size(), y), lambda: items)

    def twice(t, y, items):
        return tf.while_loop(
            lambda n, _: n < 2, lambda n, a: (n + 1, a.write(2 * t + n, y)), (0, items)
        )[1]

    counted = appended(lambda t, _: t < tf.shape(x)[0], twice, x)
    early = appended(lambda t, y: (t < 20) & is_small(t, y), each_step, x)
    by_cond = appended(
        lambda t, y: tf.cond(is_small(t, y), lambda: t <= 30, lambda: False), each_step, x
    )
    picked = appended(is_small, sometimes, x, maximum_iterations=12)
    by_hand = tf.TensorArray("float32", 1, dynamic_size=True).write(0, x).write(1, -x)
    return [
        *(counted.stack(), early.stack(), early.size(), by_cond.concat(), picked.stack()),
        *(tf.transpose(tf.cast(early.stack(), "int32"), [1, 0, 2]), early.read(2), by_hand.stack()),
    ]


def unbounded(x):
    """It needs `max_list_size`, and later ops need its length."""
    stacked = appended(is_small, each_step, x).stack()
    return [stacked, tf.reduce_mean(stacked, 0), tf.concat([stacked[::-1], x[None]], 0)]


def pushed(x):
    def push(items, y):
        return raw.TensorListPushBack(input_handle=items, tensor=y)

    kind = {"element_shape": tf.shape(x), "element_dtype": "float32"}
    start = push(raw.EmptyTensorList(max_num_elements=25, **kind), x), x
    items, _ = tf.while_loop(
        lambda _, y: is_small(0, y), lambda items, y: (push(items, y), y * 2), start
    )
    rest, last = raw.TensorListPopBack(input_handle=push(items, -x), **kind)
    return [
        raw.TensorListStack(input_handle=rest, **kind),
        last,
        raw.TensorListLength(input_handle=items),
    ]


def cases(seed):
    """name: (function, inputs, whether control flow is version 2)."""
    rng = np.random.default_rng(seed)
    x = (rng.normal(size=(3, 4, 5)) * 2).astype(np.float32)
    edges = np.array([0, 0.5, 1.5, 2.5, -0.5, -2.25, 1, 0.1, 7, 100, np.inf, np.nan], np.float32)
    floats = np.r_[edges[:-2], x[0, 0]]
    whole = rng.integers(-50, 50, (3, 4, 5), np.int32)
    divisors = rng.choice(np.array([-7, -2, 1, 3, 40], np.int32), 5)
    indices, one = rng.integers(0, 3, (3, 2), np.int32), np.int32(1)
    image, kernel, weights = (
        rng.normal(size=shape).astype(np.float32) / 2
        for shape in [(2, 7, 9, 4), (3, 2, 4, 6), (7, 8)]
    )
    plain = {
        "one float": (each(ANY_FLOAT), [floats]),
        "not finite": (each("IsNan IsInf IsFinite Abs Neg Sigmoid Tanh Softplus"), [edges]),
        "one integer": (each(ANY_INTEGER), [whole]),
        "one complex": (each(ANY_COMPLEX), [(x + 1j * x[0]).astype(np.complex64)]),
        "two floats": (each(f"{TWO_NUMBERS} {TWO_FLOATS}"), [floats[:, None], floats]),
        "two integers": (each(f"{TWO_NUMBERS} {TWO_INTEGERS}"), [whole, divisors]),
        "integer powers": (each("Pow"), [whole[0], np.array([0, 1, 5, 64, 99], np.int32)]),
        "reductions": (each(REDUCTIONS, [0, -1], keep_dims=True), [x]),
        "integer reductions": (each(REDUCTIONS, 1), [whole]),
        "byte reductions": (each(REDUCTIONS, 1), [whole.astype(np.uint8)]),
        "slices": (slices, [x]),
        "traced slices": (traced_slices, [x, one]),
        "gathers": (gathers, [x, indices]),
        "shapes": (shapes, [x]),
        "products": (products, [x]),
        "others": (others, [x]),
        "one double": (each(ANY_FLOAT), [floats.astype(np.float64)]),
        "64 bits": (wide, [np.int64(7), x[0, 0].astype(np.float64)]),
        "lists": (lists, [x]),
        "rest": (rest, [x, indices[:, 0]]),
        "convolutions": (convolutions, [image, kernel]),
        "images": (images, [image, kernel]),
        "cells": (cells, [x / 2, weights]),
    }
    loops = {
        "recurrent": (recurrent, [x, np.array([2, 0, 1, 2], np.int32)]),
        "nested": (nested, [x, one]),
        "no trips": (no_trips, [x[0, :0]]),
        "pieces": (pieces, [x]),
        "decoders": (decoders, [x[0]]),
        "unbounded": (unbounded, [x[0]]),
        "pushed": (pushed, [x[0]]),
    }
    single = {name: (*case, False) for name, case in plain.items()}
    single["frozen"] = frozen, [x[0, 0], np.int32(5)], True
    return single | {
        f"{name}, version {1 + v2}": (*case, v2)
        for name, case in loops.items()
        for v2 in (False, True)
    }


def freeze(function, fed):
    """A function that puts the frozen nodes into the current graph."""
    specs = map(tf.TensorSpec.from_tensor, fed)
    traced = tf.function(function, autograph=False).get_concrete_function(*specs)
    lowered = convert_variables_to_constants_v2(traced, lower_control_flow=True)
    return lambda *inputs: tf.import_graph_def(
        lowered.graph.as_graph_def(),
        {x.name: value for x, value in zip(lowered.inputs, inputs, strict=True)},
        [y.name for y in lowered.outputs],
    )


def run(function, inputs, version_2):
    """The graph's bytes, and the outputs that it names out0, out1 and so on."""
    v1.enable_control_flow_v2() if version_2 else v1.disable_control_flow_v2()
    with tf.Graph().as_default() as graph:
        fed = [v1.placeholder(x.dtype, [None] * x.ndim, f"in{n}") for n, x in enumerate(inputs)]
        if function in (shapes, products, convolutions):  # unstack, tensordot and XLA need sizes
            fed[0].set_shape(inputs[0].shape)
        if function is frozen:
            function = freeze(function, fed)
        outputs = [tf.identity(y, f"out{n}") for n, y in enumerate(tf.nest.flatten(function(*fed)))]
        contents = graph.as_graph_def().SerializeToString(deterministic=True)
        options = v1.ConfigProto()
        options.graph_options.rewrite_options.disable_meta_optimizer = True
        with v1.Session(config=options) as session:
            return contents, session.run(outputs, dict(zip(fed, inputs, strict=True)))


if __name__ == "__main__":
    arrays = {}
    for name, (function, inputs, version_2) in cases(seed=0).items():
        contents, outputs = run(function, inputs, version_2)
        arrays[f"{name}/graph"] = np.frombuffer(contents, np.uint8)
        arrays |= {f"{name}/in{n}": x for n, x in enumerate(inputs)}
        arrays |= {f"{name}/out{n}": x for n, x in enumerate(outputs)}
    np.savez_compressed(Path(__file__).parent / "recorded/ops.npz", **arrays)
