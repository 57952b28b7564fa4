"""Each module here lists its studies as `STUDIES`."""

import importlib
import pkgutil

from benchmarks.study import Study

STUDIES: list[Study] = [
    study
    for module in pkgutil.iter_modules(__path__)
    for study in getattr(importlib.import_module(f"{__name__}.{module.name}"), "STUDIES", ())
]
