import colorsys

import numpy as np
import pytest
from formulas import assert_close, assert_follows, normal
from scipy import ndimage

import gingham
from gingham.ops import image

SCIPY_MODES = {
    "constant": "grid-constant",
    "nearest": "nearest",
    "wrap": "grid-wrap",
    "mirror": "mirror",
    "reflect": "reflect",
}
KERNELS = {
    "bilinear": lambda d: np.maximum(1 - d, 0),
    "bicubic": lambda d: np.select(
        [d < 1, d < 2], [np.polyval([1.5, -2.5, 0, 1], d), np.polyval([-0.5, 2.5, -4, 2], d)]
    ),
    "lanczos3": lambda d: np.sinc(d) * np.sinc(d / 3) * (d < 3),
    "lanczos5": lambda d: np.sinc(d) * np.sinc(d / 5) * (d < 5),
}


def resampled(x, axis, size, scale, shift, method, antialias):
    centres = (np.arange(size)[:, None] + 0.5 - shift) / scale
    distances = abs(centres - 0.5 - np.arange(x.shape[axis]))
    weights = KERNELS[method](distances * min(scale, 1) if antialias else distances)
    is_inside = (centres >= 0) & (centres <= x.shape[axis])
    weights = is_inside * weights / np.where(is_inside, weights.sum(1, keepdims=True), 1)
    return np.moveaxis(np.tensordot(weights, x, (1, axis)), 0, axis)


def sampled(images, xs, ys, order=1, mode="constant", fill=0):
    def channel(plane, x, y):
        return ndimage.map_coordinates(plane, [y, x], None, order, SCIPY_MODES[mode], fill)

    examples = zip(np.moveaxis(images, 3, 1), xs, ys, strict=True)
    return np.stack([np.stack([channel(p, x, y) for p in planes], -1) for planes, x, y in examples])


@pytest.mark.parametrize(
    ("method", "antialias", "old", "new"),
    [
        ("bilinear", False, (4, 5), (8, 15)),
        ("bilinear", False, (2, 9), (4, 18)),
        ("bilinear", False, (12, 7), (4, 11)),
        ("bilinear", True, (16, 20), (8, 15)),
        ("bicubic", False, (6, 1), (9, 3)),
        ("bicubic", True, (30, 9), (12, 1)),
        ("lanczos3", True, (24, 5), (6, 5)),
        ("lanczos5", False, (3, 14), (6, 21)),
    ],
)
def test_resize(device, method, antialias, old, new):
    def formula(x):
        for axis, size in enumerate(new, start=1):
            x = resampled(x, axis, size, size / x.shape[axis], 0, method, antialias)
        return x

    assert_follows(lambda x: image.resize(x, new, method, antialias), formula, normal(2, *old, 3))


def test_every_small_pair_of_sizes_is_resized_with_all_its_taps():
    for old, new, antialias in np.ndindex(12, 12, 2):
        x = normal(old + 1, 1, 1)
        expected = resampled(x, 0, new + 1, (new + 1) / (old + 1), 0, "bicubic", antialias)
        with gingham.device("reference"):
            assert_close(image.resize(x, (new + 1, 1), "bicubic", antialias), expected)


@pytest.mark.parametrize(
    ("size", "rows", "columns"),
    [((8, 2), [0, 0, 1, 1, 2, 2, 3, 3], [1, 4]), ((3, 7), [0, 2, 3], [0, 1, 2, 3, 3, 4, 5])],
)
def test_nearest_resizing(device, size, rows, columns):
    assert_follows(
        lambda x: image.resize(x, size, "nearest", data_format="channels_first"),
        lambda x: x[:, rows][:, :, columns],
        normal(2, 4, 6),
    )


def test_resizing_to_the_aspect_ratio(device):
    x = np.arange(12, dtype="uint8").reshape(2, 6, 1)
    cropped = image.resize(x, (2, 2), "nearest", crop_to_aspect_ratio=True)
    np.testing.assert_array_equal(cropped, x[:, 2:4], strict=True)
    padded = image.resize(x, (6, 6), "nearest", pad_to_aspect_ratio=True, fill_value=99)
    np.testing.assert_array_equal(padded, np.pad(x, [(2, 2), (0, 0), (0, 0)], constant_values=99))


def test_scale_and_translate_by_tensors(device):
    def formula(x, scale, shift):
        x = resampled(x, 0, 6, scale[0], shift[0], "bicubic", True)
        return resampled(x, 2, 9, scale[1], shift[1], "bicubic", True)

    assert_follows(
        lambda x, a, b: image.scale_and_translate(x, (6, 2, 9), a, b, (0, 2), "bicubic"),
        formula,
        normal(7, 2, 5),
        np.float32([0.61, 1.7]),
        np.float32([1.31, -0.7]),
    )


@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize("mode", SCIPY_MODES)
def test_map_coordinates(device, mode, order):
    assert_follows(
        lambda x, at: image.map_coordinates(x, at, order, mode, 0.5),
        lambda x, at: ndimage.map_coordinates(x, at, None, order, SCIPY_MODES[mode], 0.5),
        normal(4, 5),
        2 + 4 * normal(2, 6, 7),
    )


def test_integers_are_rounded_and_far_places_are_filled(device):
    places = np.float32([[0.26, 0.5, 1e20, -1e20]])
    found = image.map_coordinates(np.uint8([0, 255]), places, 1, fill_value=7)
    np.testing.assert_array_equal(found, np.uint8([66, 128, 7, 7]), strict=True)


@pytest.mark.parametrize(("order", "mode"), [(1, "constant"), (0, "reflect")])
def test_affine_transform(device, order, mode):
    def formula(images, transforms):
        y, x = np.indices(images.shape[1:3])
        xs, ys = np.einsum("nij,jhw->inhw", transforms[:, :6].reshape(-1, 2, 3), [x, y, x * 0 + 1])
        return sampled(images, xs, ys, order, mode, 0.5)

    assert_follows(
        lambda x, t: image.affine_transform(x, t, ["nearest", "bilinear"][order], mode, 0.5),
        formula,
        normal(2, 5, 6, 3),
        normal(2, 8),
    )


def test_one_transform_for_a_batch_with_channels_first(device):
    x = normal(2, 3, 4, 5)
    shift = [1, 0, 2, 0, 1, -1, 0, 0]
    y = image.affine_transform(x, shift, fill_mode="wrap", data_format="channels_first")
    np.testing.assert_array_equal(y, np.roll(x, (1, -2), (2, 3)))


def homography(start, end):
    rows = []
    for (u, v), (x, y) in zip(start, end, strict=True):
        rows += [[x, y, 1, 0, 0, 0, -u * x, -u * y], [0, 0, 0, x, y, 1, -v * x, -v * y]]
    return np.append(np.linalg.solve(rows, start.ravel()), 1).reshape(3, 3)


def test_perspective_transform(device):
    def formula(images, starts, ends):
        y, x = np.indices(images.shape[1:3])
        matrices = list(map(homography, starts, ends))
        xs, ys, depths = np.einsum("nij,jhw->inhw", matrices, [x, y, x * 0 + 1])
        return sampled(images, xs / depths, ys / depths)

    corners = np.float32([[0, 0], [0, 5], [6, 0], [6, 5]])
    points = corners + normal(2, 2, 4, 2) / 2
    assert_follows(image.perspective_transform, formula, normal(2, 5, 6, 2), *points)


def test_a_homography_of_a_large_image_is_right_to_a_fraction_of_a_pixel(device):
    start = np.float32([[0, 0], [0, 3000], [4000, 0], [4000, 3000]])
    end = start + 300 * normal(4, 2)
    matrix = np.append(image.compute_homography_matrix(start, end), 1).reshape(3, 3)
    moved = np.column_stack([end, np.ones(4)]) @ matrix.T
    np.testing.assert_allclose(moved[:, :2] / moved[:, 2:], start, atol=0.01)


@pytest.mark.parametrize("sigma", [0.4, 3.0])
def test_elastic_transform_with_run_time_parameters(device, sigma):
    x = normal(2, 9, 11, 2)
    noise = np.asarray(gingham.ops.random.normal(5, (2, 2, 9, 11)), "float64") * sigma
    across, down = 2 * ndimage.gaussian_filter(
        noise, sigma, mode="constant", truncate=9, axes=(2, 3)
    )
    rows, columns = np.indices((9, 11))
    found = gingham.jit(image.elastic_transform)(5, x, np.float32(2), np.float32(sigma))
    assert_close(found, sampled(x, columns + across, rows + down, mode="reflect"))


def test_gaussian_blur(device):
    assert_follows(
        lambda x, sigma: image.gaussian_blur(x, (3, 5), sigma),
        lambda x, s: ndimage.gaussian_filter(x, s, mode="constant", radius=(1, 2), axes=(0, 1)),
        normal(6, 7, 3),
        np.float32([0.7, 2]),
    )


def test_a_blur_of_no_width(device):
    x = normal(4, 5, 1)
    expected = (x + np.pad(x[:, 1:], [(0, 0), (0, 1), (0, 0)])) / 2
    assert_close(image.gaussian_blur(x, (3, 4), (0, 0.001)), expected)


def test_sobel_edges(device):
    def formula(x):
        planes = [[ndimage.sobel(p, axis, mode="constant") for axis in (0, 1)] for p in x[0]]
        return np.moveaxis(planes, 1, -1)[None]

    assert_follows(lambda x: image.sobel_edges(x, "channels_first"), formula, normal(1, 2, 5, 6))


@pytest.mark.parametrize("name", ["rgb_to_hsv", "hsv_to_rgb"])
def test_colour_spaces(device, name):
    def formula(x):
        return np.apply_along_axis(lambda pixel: getattr(colorsys, name)(*pixel), -1, x)

    op = getattr(image, name)
    assert_follows(op, formula, np.random.default_rng(0).random((6, 7, 3), "float32"))
    corners = np.float32(list(np.ndindex(2, 2, 2)))[None]
    assert_close(op(corners), formula(corners))
    assert np.isfinite(gingham.grad(op)(corners)).all()


def test_grayscale(device):
    x = normal(2, 4, 5, 3)
    assert_follows(image.rgb_to_grayscale, lambda x: x @ [[0.2989], [0.587], [0.114]], x)
    np.testing.assert_array_equal(image.rgb_to_grayscale(x[..., :1]), x[..., :1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: image.resize(x[0], (2, 2)), "Invalid images rank"),
        (lambda x: image.resize(x, (2, 0)), "size must be"),
        (lambda x: image.resize(x[:0], (2, 2)), "no pixels"),
        (lambda x: image.resize(x, (2, 2), "area"), "`interpolation`"),
        (lambda x: image.affine_transform(x, [1, 0, 0, 0, 1, 0]), "8 numbers"),
        (lambda x: image.affine_transform(x, normal(2, 8)), "2 transforms for 1 images"),
        (lambda x: image.affine_transform(x, normal(8), fill_mode="edge"), "`fill_mode`"),
        (lambda x: image.perspective_transform(x, normal(3, 2), normal(4, 2)), "start_points"),
        (lambda x: image.map_coordinates(x, normal(2, 4), 1), "rank of `inputs`"),
        (lambda x: image.map_coordinates(x, normal(3, 4), 3), "`order`"),
        (lambda x: image.rgb_to_hsv(x.astype("int32")), "expected float"),
        (lambda x: image.rgb_to_grayscale(x[..., :2]), "channel size"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call(normal(4, 5, 3))
