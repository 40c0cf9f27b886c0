"""ONNX Runtime's options, so that a program that sets them runs unchanged.

They tune its graph optimiser, its threads and its logs. None changes a result. Gingham acts on
none of them, and says so of those that a program may count on.
"""

from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache

from gingham import settings
from gingham.backends.cpu import machine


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
    optimized_model_filepath: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Needless here, since a model is compiled for the sizes that it is fed."""


def report_unmet(options: SessionOptions) -> None:
    """Says, once in a process, that a number of threads or a file was asked for in vain."""
    asked = options.intra_op_num_threads
    if asked > 0 and asked != (threads := settings.threads() or machine.usable_cores()):
        _notify_once(
            f"intra_op_num_threads is not read: on the CPU, all sessions share {threads} "
            f"thread{'s' * (threads > 1)}. Set GINGHAM_THREADS={asked} before Python starts."
        )
    if options.optimized_model_filepath:
        _notify_once("optimized_model_filepath is not read, and no model is written there.")
    if options.enable_profiling:
        _notify_once("enable_profiling is not read. Use `with gingham.record()` around a run.")


@cache
def _notify_once(message: str) -> None:
    settings.notify(message)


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
