"""ONNX Runtime's options, so that a program that sets them runs unchanged.

They tune its graph optimiser, its threads and its logs. None changes a result, and Gingham reads
none of them.
"""

from dataclasses import dataclass, field
from enum import IntEnum


class GraphOptimizationLevel(IntEnum):
    """How far ONNX Runtime would rewrite the graph."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """Whether ONNX Runtime would run independent nodes at once."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass
class SessionOptions:
    """Accepted for compatibility. GINGHAM_THREADS sets the number of threads."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_profiling: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Needless here, since a model is compiled for the sizes that it is fed."""


@dataclass
class RunOptions:
    """Accepted for compatibility."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""


def set_default_logger_severity(level: int) -> None:
    """Accepted for compatibility. GINGHAM_DEBUG sets how much is logged."""


def disable_telemetry_events() -> None:
    """Accepted for compatibility. Gingham has no telemetry."""
