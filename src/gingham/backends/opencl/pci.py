"""A device's PCI slot, PCI numbers, retail name and generation, from its maker's extensions.

pyopencl passes on only the queries that it knows, so these go straight to the loader.
"""

from __future__ import annotations

import ctypes
import struct
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import pyopencl as cl

_BUS_INFO_KHR, _ID_INTEL = 0x410F, 0x4251
_PCIE_ID_AMD, _TOPOLOGY_AMD, _BOARD_NAME_AMD = 0x4034, 0x4037, 0x4038
_BUS_NV, _SLOT_NV, _DOMAIN_NV = 0x4008, 0x4009, 0x400A
_MAJOR_NV, _MINOR_NV, _SUBGROUP_SIZES_INTEL = 0x4000, 0x4001, 0x4108
_AMD, _NVIDIA = "cl_amd_device_attribute_query", "cl_nv_device_attribute_query"
_INTEL = "cl_intel_device_attribute_query"


def bus(device: cl.Device) -> str:
    """The device's PCI slot as Linux writes it, or "" if its driver does not say."""
    if place := _numbers(device, "cl_khr_pci_bus_info", _BUS_INFO_KHR, "4I"):
        domain, number, slot, function = place
    elif (place := _numbers(device, _AMD, _TOPOLOGY_AMD, "I17x3B")) and place[0] == 1:  # PCIe
        domain, number, slot, function = 0, *place[1:]
    elif place := _numbers(device, _NVIDIA, _BUS_NV) + _numbers(device, _NVIDIA, _SLOT_NV):
        (domain,) = _numbers(device, _NVIDIA, _DOMAIN_NV) or (0,)
        number, (slot, function) = place[0], divmod(place[-1], 8)
    else:
        return ""
    return f"{domain:04x}:{number:02x}:{slot:02x}.{function:x}"


def vendor_id(device: cl.Device) -> int:
    """The maker's PCI number, or 0 for the larger numbers that are Khronos's or Apple's own."""
    return device.vendor_id if device.vendor_id <= 0xFFFF else 0


def product_id(device: cl.Device) -> int:
    if said := _numbers(device, _INTEL, _ID_INTEL) or _numbers(device, _AMD, _PCIE_ID_AMD):
        return said[0]
    with suppress(OSError, ValueError):
        folder = Path("/sys/bus/pci/devices", bus(device))
        vendor, product = (int((folder / x).read_text(), 16) for x in ("vendor", "device"))
        return product if vendor == device.vendor_id else 0
    return 0


def board_name(device: cl.Device) -> str:
    """An AMD card's retail name. The device itself is named after its chip."""
    return _ask(device, _AMD, _BOARD_NAME_AMD, 256).split(b"\0")[0].decode(errors="replace").strip()


def compute_capability(device: cl.Device) -> int:
    """NVIDIA's number for a card's generation, such as 86, or else 0."""
    version = _numbers(device, _NVIDIA, _MAJOR_NV) + _numbers(device, _NVIDIA, _MINOR_NV)
    return 10 * version[0] + version[-1] if version else 0


def least_subgroup(device: cl.Device) -> int:
    """The smallest subgroup that a kernel can ask Intel's driver for, or else 0."""
    sizes = _numbers(device, "cl_intel_required_subgroup_size", _SUBGROUP_SIZES_INTEL, "8N")
    return min(filter(None, sizes), default=0)


def _numbers(device: cl.Device, extension: str, query: int, layout: str = "I") -> tuple[int, ...]:
    answer = _ask(device, extension, query, struct.calcsize(layout))
    return struct.unpack(layout, answer) if answer else ()


def _ask(device: cl.Device, extension: str, query: int, size: int) -> bytes:
    if extension not in device.extensions.split():
        return b""
    answer, handle = ctypes.create_string_buffer(size), ctypes.c_void_p(device.int_ptr)
    with suppress(OSError, AttributeError):  # the loader was not found
        if _loader().clGetDeviceInfo(handle, query, ctypes.c_size_t(size), answer, None) == 0:
            return answer.raw
    return b""


@cache
def _loader() -> ctypes.CDLL:
    """The OpenCL loader that pyopencl uses. Off Windows, a library answers for those it links."""
    return ctypes.CDLL("OpenCL.dll" if sys.platform == "win32" else cl._cl.__file__)
