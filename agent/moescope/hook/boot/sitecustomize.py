"""`moescope run` puts this folder first on PYTHONPATH, so that every Python it starts runs this file."""

import importlib.machinery
import importlib.util
import os
import sys


def _load(name: str, path: "list[str]") -> None:
    spec = importlib.machinery.PathFinder.find_spec(name, path)
    if spec is not None and spec.loader is not None:
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]
if sys.version_info >= (3, 11):  # noqa: UP036 (COMMAND may start any Python)
    if importlib.util.find_spec("moescope") is None:  # Another environment gets this package and none of its libraries.
        _load("moescope", [os.path.normpath(os.path.join(_here, "..", "..", ".."))])
    importlib.import_module("moescope.hook.automatic").install()
_load("sitecustomize", sys.path)  # The one that this file hides.
