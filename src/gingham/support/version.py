"""Gingham's own version, for the keys of what is kept on disk."""

from functools import cache


@cache
def installed_version() -> str:
    from importlib import metadata  # slow to import

    try:
        return metadata.version("gingham")
    except metadata.PackageNotFoundError:
        return "unknown"
