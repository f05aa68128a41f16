"""Serves nnabla's import paths from nnlayers."""

from __future__ import annotations

import importlib
import logging
import pkgutil
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from nnlayers.compat.extensions import ExtensionModule
from nnlayers.compat.old_numpy import restore_numpy_names
from nnlayers.compat.paths import IMPORTED, SOURCES
from nnlayers.ext_utils import list_extensions
from nnlayers.log import logger

_ROOTS = ("nnabla", "nnabla_ext")
_MISSING = object()


def _not_covered(name: str) -> str:
    return f"{name} is not covered by nnlayers: docs/from-nnabla.md lists what is"


def _is_covered(path: str) -> bool:
    package, _, name = path.partition(".")
    return path in SOURCES or (package == "nnabla_ext" and name in list_extensions())


def _public_names(source: Any) -> list[str]:
    return getattr(source, "__all__", [name for name in dir(source) if not name.startswith("_")])


class _Facade(ModuleType):
    """One of nnabla's modules, which looks each name up in its sources."""

    def _sources(self) -> list[Any]:
        if self.__name__ not in SOURCES:
            return [ExtensionModule(self.__name__.removeprefix("nnabla_ext."))]
        sources = SOURCES[self.__name__]
        return [
            pkgutil.resolve_name(s) if ":" in s else importlib.import_module(s) for s in sources
        ]

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            listed = (key for source in self._sources() for key in _public_names(source))
            return [key for key in listed if hasattr(self, key)]
        path = f"{self.__name__}.{name}"
        if path in IMPORTED:
            return importlib.import_module(IMPORTED[path])
        if _is_covered(path):
            importlib.import_module(path)
            return vars(self).get(name, sys.modules[path])
        if not name.startswith("__") or name == "__version__":
            for source in self._sources():
                value = getattr(source, name, _MISSING)
                # nnlayers' own submodules are not nnabla's of the same name.
                if value is not _MISSING and not isinstance(value, ModuleType):
                    return value
        raise AttributeError(_not_covered(path))

    def __setattr__(self, name: str, value: Any) -> None:
        if self.__name__ == "nnabla.random" and name in ("prng", "pseed"):
            setattr(self._sources()[0], name, value)
        elif isinstance(value, _Facade) and value.__name__ == "nnabla.logger":
            super().__setattr__(name, value.logger)  # `nn.logger` is the logger itself.
        else:
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.__all__]


class _Importer(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if _is_covered(fullname):
            # As a package, it also sends `from module import unknown` here, for a clear error.
            return ModuleSpec(fullname, self, origin="nnlayers.compat", is_package=True)
        if fullname.partition(".")[0] in _ROOTS:
            raise ModuleNotFoundError(_not_covered(fullname))
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Facade(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """Names are looked up when they are used."""


_IMPORTER = _Importer()


def install() -> None:
    """From here on, `import nnabla`, its submodules and `nnabla_ext` give nnlayers.

    It also puts back the names that NumPy has removed, such as `np.int`.
    """
    for root in _ROOTS:
        if root in sys.modules and not isinstance(sys.modules[root], _Facade):
            raise RuntimeError(f"{root} is already imported: call install() before importing it")
    if _IMPORTER not in sys.meta_path:
        sys.meta_path.insert(0, _IMPORTER)
    restore_numpy_names()
    logging.Logger.manager.loggerDict.setdefault("nnabla", logger)  # For `getLogger("nnabla")`.
