"""Calls of each row of the table.

Each is a Python expression in which `f` is the function, the names of `OPERANDS` are tensors, and
`CONSTANT` is the tensor [2, 5], whose value is known while tracing.
"""

import numpy as np

_rng = np.random.default_rng(0)


def _normal(*shape):
    return _rng.normal(size=shape).astype("float32")


def _unit(*shape):
    return _rng.uniform(0.1, 0.9, shape).astype("float32")


OPERANDS = {
    "x": _normal(3, 4),
    "y": _normal(3, 4),
    "p": _unit(3, 4),
    "q": _unit(3, 4),
    "v": _normal(4),
    "cube": _normal(2, 3, 4),
    "square": _normal(2, 3, 3) + 3 * np.eye(3, dtype="float32"),
    "ties": np.float32([[0, 1, -1, 6], [0.5, 6, 6, 2.5], [0, 0, -2, 1]]),
    "odd": np.float32([1, np.nan, np.inf, -np.inf]),
    "image": _unit(2, 6, 8, 3),
    "other": _unit(2, 6, 8, 3),
    "volume": _normal(1, 4, 4, 4, 2),
    "kernel": _normal(3, 2, 3, 4),
    "pixels": _rng.integers(0, 256, (6, 8, 3), "uint8"),
    "i": np.int32([2, 0, 2]),
    "n": np.int32([[7, -3, 0, 2], [1, 5, -8, 2], [4, 4, 9, -1]]),
    "b": _normal(3, 4) > 0,
    "c": _normal(3, 4) > 0,
}

_REDUCING = ["f(x)", "f(cube, [0, -1], True)", "f(ties, axis=1)"]
_TABLE = {
    "math.{negative,square,exp,expm1,sin,cos,tan,sinh,cosh,tanh,erf,erfc,atan,asinh}": ["f(x)"],
    "math.{sigmoid,softplus,log_sigmoid}": ["f(x)", "f(ties)"],
    "math.{abs,sign,floor,ceil,round,rint}": ["f(x)", "f(ties)"],
    "math.{sqrt,rsqrt,log,log1p,erfinv,reciprocal,asin,acos,atanh}": ["f(p)"],
    "math.acosh": ["f(p + 1)"],
    "math.{is_nan,is_inf,is_finite}": ["f(odd)"],
    "math.{add,subtract,multiply,squared_difference}": ["f(x, v)", "f(n, 2)", "f(x=x, y=2)"],
    "math.{divide,truediv}": ["f(x, p)", "f(n, 2)", "f(pixels, 3)"],
    "math.{floordiv,floormod}": ["f(n, 3)"],
    "math.{maximum,minimum}": ["f(x, y)", "f(ties, 0)", "f(0.0, ties)", "f(n, 1)"],
    "math.{equal,not_equal,less,less_equal,greater,greater_equal}": ["f(ties, 1)", "f(x, y)"],
    "math.{logical_and,logical_or,logical_xor}": ["f(b, c)"],
    "math.logical_not": ["f(b)"],
    "math.pow": ["f(p, y)", "f(x, 2)", "f(2.0, x)"],
    "math.atan2": ["f(x, y)"],
    "math.{divide_no_nan,multiply_no_nan}": ["f(x, p)", "f(x, tf.stop_gradient(ties))"],
    "math.xlogy": ["f(x, p)", "f(tf.stop_gradient(ties), p)"],
    "math.scalar_mul": ["f(2.0, x)"],
    "math.add_n": ["f([x, y, x])"],
    "math.reduce_{sum,mean,prod,max,min}": [*_REDUCING, "f(n, 1)", "f(x, [])"],
    "math.reduce_{std,variance,logsumexp,euclidean_norm}": _REDUCING,
    "math.reduce_{all,any}": ["f(b)", "f(b, 0, True)"],
    "math.count_nonzero": ["f(ties)", "f(n, 1, dtype=tf.int32)"],
    "math.{argmax,argmin}": ["f(x)", "f(ties, -1, tf.int32)"],
    "math.{cumsum,cumprod}": ["f(x)", "f(x, 1, True)", "f(x, -1, exclusive=True, reverse=True)"],
    "math.l2_normalize": ["f(x)", "f(x, axis=1)", "f(x * 0, 0)"],
    "math.unsorted_segment_{sum,mean,max,min}": ["f(x, i, 4)"],
    "math.confusion_matrix": ["f(i, i[::-1] // 2, 4)"],
    "math.top_k": ["f(x, 2)", "f(ties).indices"],
    "math.in_top_k": ["f(i, x, 2)"],
    "compat.v1.math.in_top_k": ["f(x, i, 2)"],
    "{sort,argsort}": ["f(x)", "f(n * n + tf.range(4), 0, 'DESCENDING')", "f(x, 0, 'DESCENDING')"],
    "clip_by_value": ["f(ties, 0, 1)", "f(x, -p, q)"],
    "clip_by_norm": ["f(x, 1.0)", "f(x, 1.5, axes=[1])"],
    "clip_by_global_norm": ["f([x, v], 1.0)", "f([x], 100.0)"],
    "experimental.numpy.{add,subtract,multiply,maximum,minimum}": ["f(x, y)"],
    "experimental.numpy.{square,sqrt,exp,log,sin,cos,tanh,absolute}": ["f(p)"],
    "experimental.numpy.{matmul,dot}": ["f(x, v)", "f(x, tf.transpose(y))"],
    "experimental.numpy.{sum,mean,max,min}": ["f(x)", "f(x, axis=0, keepdims=True)"],
    "{stop_gradient,identity,shape,size,rank,zeros_like,ones_like,convert_to_tensor}": ["f(x)"],
    "is_tensor": ["tf.constant([f(x), f([x])])"],
    "constant": ["f(n)", "f(n, shape=[4, 3])"],
    "cast": ["f(x, tf.int32)", "f(n, 'float32')", "f(x, tf.float16)", "f(n, np.int64)"],
    "ensure_shape": ["f(x, [None, 4])"],
    "{zeros,ones}": ["f(CONSTANT)", "f([CONSTANT[0], 2], tf.int32)"],
    "fill": ["f([2, 3], v[0])"],
    "range": ["f(CONSTANT[0])", "f(1, CONSTANT[1], 2, dtype=tf.float32)"],
    "linspace": ["f(v[0], v[1], 5)"],
    "meshgrid": ["f(v, x[0, :2])", "f(v, x[0, :2], indexing='ij')"],
    "one_hot": ["f(i, 4)", "f(n, 3, 5, -1, axis=0)", "f(i, 3, dtype=tf.int32)"],
    "sequence_mask": ["f(i, 4)", "f(i, 3, tf.float32)"],
    "reshape": ["f(x, [-1])", "f(x, (tf.shape(x)[1], -1))", "f(x, tf.shape(y)[::-1])"],
    "expand_dims": ["f(x, -1)"],
    "squeeze": ["f(x[None, :, :1])", "f(x[None, :, :1], [0])"],
    "transpose": ["f(cube)", "f(cube, perm=[1, 0, 2])"],
    "broadcast_to": ["f(v, [2, 4])"],
    "{concat,stack}": ["f([x, y], 0)", "f((x, tf.ones((3, 4))), axis=-1)"],
    "unstack": ["f(x)", "f(x, axis=1)"],
    "split": ["f(x, 3)", "f(x, [1, -1, 1], axis=1)"],
    "tile": ["f(x, [2, 1])"],
    "repeat": ["f(x, 2)", "f(x, [1, 0, 2], axis=0)"],
    "reverse": ["f(cube, [0, -1])"],
    "roll": ["f(x, 1, 0)", "f(x, [-1, 2], [0, 1])"],
    "{pad,compat.v1.pad}": [
        "f(x, [[1, 0], [0, 2]])",
        "f(x, [[1, 0], [0, 2]], constant_values=3)",
        "f(x, [[1, 1], [2, 0]], 'REFLECT')",
        "f(x, [[1, 1], [2, 0]], 'SYMMETRIC')",
    ],
    "slice": ["f(x, [1, 1], [2, -1])"],
    "where": ["f(b, x, 0.0)", "f(b, 1, 0)", "f(CONSTANT > 2)"],
    "boolean_mask": ["f(x[:2], CONSTANT > 2)"],
    "{gather,compat.v1.gather}": [
        "f(x, i)",
        "f(x, [[3, 0]], axis=-1)",
        "f(x, i, batch_dims=1)",
        "f(cube, [[3, 0], [1, 1]], axis=2, batch_dims=1)",
    ],
    "gather_nd": ["f(cube, [[1, 2], [0, 0]])", "f(cube, [[[2]], [[0]]], batch_dims=1)"],
    "scatter_nd": ["f(i[:, None], x, [4, 4])"],
    "tensor_scatter_nd_{update,add}": ["f(x, [[2], [0]], y[:2])"],
    "linalg.{det,inv,trace,diag_part,matrix_transpose}": ["f(square)"],
    "linalg.cholesky": ["f(tf.matmul(square, square, transpose_b=True))"],
    "linalg.solve": ["f(square, cube)"],
    "linalg.cross": ["f(x[:, :3], y[:, :3])"],
    "linalg.matmul": ["f(square, cube)", "f(x, y, transpose_b=True)", "f(x, y, True)"],
    "linalg.matvec": ["f(cube, v)"],
    "einsum": ["f('bij, kj->bik', cube, x)"],
    "tensordot": ["f(cube, x, 2)", "f(cube, x, [[1], [0]])"],
    "linalg.diag": ["f(x)"],
    "linalg.set_diag": ["f(x, v[:3])"],
    "linalg.band_part": ["f(x, -1, 0)", "f(cube, 1, 1)"],
    "{norm,linalg.normalize}": ["f(x)", "f(x, 1, 1)", "f(x, np.inf, axis=0)", "f(x, 3, -1)"],
    "linalg.global_norm": ["f([x, v])"],
    "nn.{relu,relu6,elu,selu,softsign,leaky_relu,gelu,silu,l2_loss}": ["f(x)", "f(ties)"],
    "nn.{softmax,log_softmax}": ["f(x)", "f(cube, 1)"],
    "nn.sigmoid_cross_entropy_with_logits": ["f(labels=p, logits=x)", "f(p, ties)"],
    "nn.softmax_cross_entropy_with_logits": ["f(labels=tf.nn.softmax(p), logits=x)"],
    "nn.weighted_cross_entropy_with_logits": ["f(p, x, 3.0)"],
    "nn.sparse_softmax_cross_entropy_with_logits": ["f(i, x)"],
    "nn.compute_average_loss": ["f(v)", "f(v, global_batch_size=8)"],
    "nn.moments": ["f(cube, [0, 1])", "f(x, [0], keepdims=True)"],
    "nn.batch_normalization": ["f(x, v, p, y, q, 1e-3)", "f(x, v, p, None, None, 1e-3)"],
    "nn.bias_add": ["f(x, v)"],
    "nn.embedding_lookup": ["f(x, i)"],
    "nn.conv1d": ["f(image[0], kernel[0], 2, 'SAME')"],
    "nn.conv2d": [
        "f(image, kernel, [1, 2, 1, 1], 'SAME')",
        "tf.stop_gradient(f(image, kernel, 1, 'VALID', dilations=2))",  # none on TensorFlow's CPU
        "f(image, kernel, 1, [[0, 0], [1, 2], [0, 1], [0, 0]])",
    ],
    "nn.conv3d": ["f(volume, volume[0, :2, :2, :2, :, None], [1] * 5, 'SAME')"],
    "nn.convolution": ["f(image, kernel)"],
    "compat.v1.nn.convolution": ["f(image, kernel, 'SAME', strides=[2, 2])"],
    "nn.depthwise_conv2d": ["f(image, kernel, [1, 2, 2, 1], 'SAME')"],
    "nn.conv2d_transpose": ["f(image, kernel[:, :, :2, :3], [2, 11, 16, 2], 2)"],
    "nn.{max,avg}_pool{,2d}": ["f(image, 2, 2, 'VALID')", "f(image, [1, 3, 3, 1], 2, 'SAME')"],
    "nn.{max,avg}_pool1d": ["f(cube, 2, 1, 'SAME')"],
    "nn.{max,avg}_pool3d": ["f(volume, 2, 2, 'VALID')"],
    "nn.space_to_depth": ["f(image, 2)"],
    "nn.depth_to_space": ["f(tf.tile(image, [1, 1, 1, 4]) * tf.range(12.0), 2)"],
    "image.resize": [
        *[f"f(image, (9, 5), {m!r})" for m in ("bilinear", "nearest", "lanczos3")],
        "f(image, (12, 4), 'bicubic')",  # TensorFlow rounds other positions to 1/1024 of a pixel
        "f(tf.stop_gradient(image), (4, 5), 'area')",
        "f(pixels, [3, 3], antialias=True)",
        "f(pixels, [3, 9], preserve_aspect_ratio=True)",
    ],
    "image.{flip_left_right,flip_up_down,transpose,rot90}": ["f(image)", "f(pixels)"],
    "image.{rgb_to_grayscale,per_image_standardization}": ["f(image)", "f(pixels)"],
    "image.{total_variation,image_gradients,sobel_edges,rgb_to_hsv}": ["f(image)"],
    "image.hsv_to_rgb": ["f(tf.stop_gradient(image))"],  # TensorFlow has no gradient
    "image.grayscale_to_rgb": ["f(image[..., :1])"],
    "image.crop_to_bounding_box": ["f(image, 1, 2, 3, 4)"],
    "image.pad_to_bounding_box": ["f(image, 1, 2, 9, 10)"],
    "image.resize_with_crop_or_pad": ["f(image, 3, 11)"],
    "image.central_crop": ["f(image, 0.6)"],
    "image.extract_patches": [
        "f(image, [1, 3, 2, 1], [1, 2, 2, 1], [1, 1, 1, 1], 'SAME')",
        "f(image, [1, 2, 2, 1], [1, 1, 3, 1], [1, 2, 1, 1], 'VALID')",
    ],
    "image.convert_image_dtype": [
        "f(pixels, tf.float32)",
        "f(image, tf.uint8)",
        "f(pixels, 'int16')",
    ],
    "image.adjust_brightness": ["f(image, 0.2)", "f(pixels, 0.2)"],
    "image.adjust_{contrast,hue,saturation}": ["f(tf.stop_gradient(image), 0.3)"],  # no gradient
    "image.psnr": ["f(image, other, 1.0)", "f(pixels, pixels // 2, 255)"],
    "image.ssim": ["f(image, other, 1.0, filter_size=3)"],
    "{cond,compat.v1.cond}": ["f(x[0, 0] > 0, lambda: x * 2, lambda: y)"],
    "while_loop": [
        "f(lambda k, s: k < 3, lambda k, s: (k + 1, s * x), (0, y))[1]",
        "f(lambda s: s[0, 0] < 3, lambda s: [s + p], [q], maximum_iterations=9)",
    ],
    "{map_fn,compat.v1.map_fn,vectorized_map}": ["f(lambda row: row * v, x)"],
    "scan": ["f(lambda a, e: a * e, x)", "f(lambda a, e: a * e + 1, x, v, reverse=True)"],
    "K.{mean,var,std}": ["f(x)", "f(b, axis=-1, keepdims=True)"],
    "K.dtype": ["tf.constant(f(x) == 'float32')"],
    "K.cast_to_floatx": ["f(n)"],
    "K.pool2d": ["f(image, (2, 2))", "f(image, (3, 3), (2, 2), 'same', pool_mode='avg')"],
    "K.pool3d": ["f(volume, (2, 2, 2))"],
    "K.ctc_batch_cost": ["f([[0, 1], [2, 0]], tf.nn.softmax(cube), [[3], [2]], [[2], [1]])"],
    # These have no rows, and are Keras's own compositions of those above.
    "K.{abs,square,exp,sum,max,flatten,batch_flatten,softmax,relu,sigmoid,l2_normalize}": ["f(x)"],
    "K.{sqrt,log,hard_sigmoid,argmax,transpose,zeros_like,expand_dims,shape,elu,cumsum}": ["f(p)"],
    "K.{binary_crossentropy,categorical_crossentropy,maximum,equal}": ["f(p, q)"],
    "K.sparse_categorical_crossentropy": ["f(i, p)"],
    "K.clip": ["f(x, 0, 1)"],
    "K.dot": ["f(cube, tf.transpose(x))"],
    "K.batch_dot": ["f(square, cube)", "f(x, y, axes=1)"],
    "K.concatenate": ["f([x, y])"],
    "K.gather": ["f(x, i)"],
    "K.switch": ["f(b, x, y)", "f(x[0, 0] > 0, x, y)"],
    "K.repeat_elements": ["f(x, 2, 1)"],
    "K.conv2d": ["f(image, kernel, padding='same')"],
    "K.spatial_2d_padding": ["f(image)"],
}

# Each draws many numbers, whose mean and spread are compared.
_DRAWS = {
    "random.{normal,truncated_normal}": ["f([4000], 1.0, 2.0)"],
    "random.uniform": ["f([4000], -1, 3)", "f([4000], 2, 5, tf.int64)"],
    "random.gamma": ["f([4000], 2.0, 3.0)", "f([2000], [2.0, 3.0])"],
    "random.categorical": ["f(x, 2000)"],
    "random.shuffle": ["f(tf.range(8000.0))[:4000] / 8000"],
    "nn.dropout": ["f(tf.ones([4000]), 0.25)"],
    "image.random_flip_{left_right,up_down}": [
        "f(tf.tile(image[:1], [4000, 1, 1, 1]))[:, 0, 0, 0]"
    ],
    "image.random_crop": ["f(image[0], [2, 3, 3])"],
    "image.random_{brightness,hue}": ["f(image[0], 0.3)"],
    "image.random_{contrast,saturation}": ["f(image[0], 0.5, 1.5)"],
}


def _expanded(pattern):
    """The names that a pattern with braces stands for, as in a shell."""
    if "{" not in pattern:
        return [pattern]
    before, rest = pattern.split("{", 1)
    choices, after = rest.split("}", 1)
    return [name for x in choices.split(",") for name in _expanded(before + x + after)]


CALLS, DRAWS = (
    {name: calls for pattern, calls in table.items() for name in _expanded(pattern)}
    for table in (_TABLE, _DRAWS)
)
