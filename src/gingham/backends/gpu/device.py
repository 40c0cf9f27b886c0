"""A device that runs the GPU schedules. Its driver is loaded when it is first given work."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping

from gingham.backends.device import Executable, Storage
from gingham.backends.driven import DrivenDevice
from gingham.backends.gpu.session import Session
from gingham.compiler.schedule.gpu.limits import Limits
from gingham.graph.dtypes import Array
from gingham.graph.node import Graph
from gingham.graph.sizes import Binding
from gingham.support.locks import Lock

_opening = Lock()


class GpuDevice(DrivenDevice):
    limits: Limits
    _session: Session | None = None

    @abstractmethod
    def open(self) -> Session:
        """Load the driver and open the device."""

    @property
    def session(self) -> Session:
        if self._session is None:
            with _opening:
                self._session = self._session or self.open()
        return self._session

    def upload(self, array: Array) -> Storage:
        return self.session.upload(array)

    def compile(self, graph: Graph, donations: Mapping[int, int]) -> Executable:
        return self.session.compile(graph, donations)

    def compile_sized(
        self, graph: Graph, donations: Mapping[int, int], *, is_eager: bool
    ) -> Callable[[Binding], Executable]:
        return self.session.compile_sized(graph, donations)
