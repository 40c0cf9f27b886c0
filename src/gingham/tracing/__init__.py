"""Tensors, and the recording of functions on them as graphs.

Outside a trace an op runs at once. Inside one it adds a node, and the tensor holds that node.

The modules are layers. From the bottom: `tensor`, `trace`, `dispatch`, `conversion` and `box`,
`cell` and `trees`, `replay`, `layout`, `operators` and `indexing`, `control`, `compiled` and
`lazy`, and last `differentiate` and `tape`.
"""

from gingham.tracing import methods

methods.attach()
