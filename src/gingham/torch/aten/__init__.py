"""ATen's ops as compositions of ours. Each family's file adds its rows to `table.OPS`."""

from gingham.torch.aten import (  # noqa: F401
    algorithms,
    attention,
    convolution,
    creation,
    elementwise,
    embeddings,
    indexing,
    normalization,
    pooling,
    products,
    quantized,
    random,
    recurrent,
    reductions,
    sampling,
    views,
)
