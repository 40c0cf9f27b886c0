"""`reference`: the NumPy interpreter as a device. Slow, and plainly right."""

from collections.abc import Mapping, Sequence

import numpy as np

from gingham import activity
from gingham.backends.device import Executable, HostDevice, HostStorage, Storage
from gingham.graph.node import Graph


class ReferenceDevice(HostDevice):
    id = "reference"
    name = "NumPy interpreter"

    def compile(self, graph: Graph, donations: Mapping[int, int]) -> Executable:
        def run(arguments: Sequence[Storage]) -> Sequence[Storage]:
            pairs = zip(arguments, graph.inputs, strict=True)
            results = graph.evaluate(*[storage.read(node.type) for storage, node in pairs])
            activity.count_launches(self.id, len(graph.nodes))
            # A result may be a view of an argument, which its owner is free to overwrite.
            results = [np.array(x, order="C") for x in results]
            storages: list[Storage] = [HostStorage(x) for x in results]
            for output, donor in donations.items():
                storages[output] = arguments[donor]
                arguments[donor].stamp = None
                np.copyto(arguments[donor].read(graph.inputs[donor].type), results[output])
            return storages

        return run
