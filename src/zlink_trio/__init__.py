"""ZLink for trio: HTTP APIs, a service mesh, stateful rooms and client sessions in one host.

Every public name is in the ``__all__`` of one subpackage and is loaded from there on first use,
so that ``import zlink_trio.connector`` brings in no server code.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from zlink_trio.app import *  # noqa: F403
    from zlink_trio.codecs import *  # noqa: F403
    from zlink_trio.contracts import *  # noqa: F403
    from zlink_trio.hosting import *  # noqa: F403
    from zlink_trio.http import *  # noqa: F403
    from zlink_trio.locations import *  # noqa: F403
    from zlink_trio.mesh import *  # noqa: F403
    from zlink_trio.objects import *  # noqa: F403
    from zlink_trio.streams import *  # noqa: F403
else:
    from importlib import import_module as _import_module
    from importlib.util import find_spec as _find_spec

    # Lightest first: a client that names only messages and errors never loads the rest.
    _PACKAGES = (
        "contracts",
        "codecs",
        "hosting",
        "locations",
        "mesh",
        "http",
        "objects",
        "streams",
        "app",
    )

    def _packages():
        return (_import_module(f"{__name__}.{package}") for package in _PACKAGES)

    def __getattr__(name):
        if name == "__all__":
            return sorted(public for package in _packages() for public in package.__all__)
        if name.isidentifier() and not name.startswith("_"):
            if _find_spec(f"{__name__}.{name}"):
                return _import_module(f"{__name__}.{name}")
            for package in _packages():
                if name in package.__all__:
                    globals()[name] = getattr(package, name)
                    return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return __getattr__("__all__")
