"""Random ops. Each call takes one seed from PyTorch's generator, so `torch.manual_seed` rules."""

from typing import Any

from gingham import ops
from gingham.graph import dtypes
from gingham.ops.creation import positions
from gingham.ops.random import coins
from gingham.ops.threefry import open_fraction
from gingham.torch.aten.table import UnsupportedError, current, lowers
from gingham.torch.values import Value
from gingham.tracing.tensor import Tensor


def _seed(generator: Any = None) -> Tensor:
    if generator is not None:
        raise UnsupportedError
    return current().fresh_seed()


@lowers("native_dropout")
def dropout(x: Value, rate: float, is_training: bool | None) -> tuple[Value, Value]:
    if is_training is False:
        return x, x.with_physical(ops.ones_like(x.physical))
    seed, shape = _seed(), x.physical.shape
    kept = coins(seed, shape, rate) if 0 < rate < 1 else ops.full(shape, rate == 0)
    scale = 1 / (1 - rate) if rate < 1 else 0.0
    return x.with_physical(x.widened().physical * kept * scale), x.with_physical(kept)


@lowers("rand rand_like")
def rand(*_: Any) -> Tensor:
    return uniform(None, 0.0, 1.0, None)


@lowers("uniform")
def uniform(_: Any, low: float, high: float, generator: Any) -> Tensor:
    return ops.random.uniform(_seed(generator), current().shape, low, high, current().dtype)


@lowers("randn randn_like")
def randn(*_: Any) -> Tensor:
    return normal(None, 0.0, 1.0, None)


@lowers("normal_functional")
def normal(_: Any, mean: float, deviation: float, generator: Any) -> Tensor:
    return ops.random.normal(_seed(generator), current().shape, mean, deviation, current().dtype)


@lowers("bernoulli.p")
def bernoulli(x: Value, chance: float, generator: Any) -> Value:
    return x.with_physical(ops.random.uniform(_seed(generator), x.physical.shape) < chance)


@lowers("randint.low")
def randint(low: int, high: int, shape: list[int], *_: Any) -> Tensor:
    is_short = max(abs(low), abs(high)) < 1 << 31
    return ops.random.randint(_seed(), shape, low, high, dtypes.INT32 if is_short else dtypes.INT64)


lowers("randint")(lambda high, shape, *_: randint(0, high, shape))
lowers("randperm")(lambda count, *_: ops.random.shuffle(_seed(), positions((count,))))
lowers("randint_like")(lambda x, high, *_: randint(0, high, x.shape))
lowers("randint_like.low_dtype")(lambda x, low, high, *_: randint(low, high, x.shape))


@lowers("exponential")
def exponential(x: Value, rate: float, generator: Any) -> Tensor:
    return -ops.log(open_fraction(_seed(generator), x.shape, dtypes.widened(x.dtype))) / rate
