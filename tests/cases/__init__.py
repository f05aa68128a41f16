"""The table of cases: every module here has a list `CASES`, for the family of its name."""

import importlib
import pkgutil

FAMILIES = {
    module.name: importlib.import_module(f"{__name__}.{module.name}").CASES
    for module in pkgutil.iter_modules(__path__)
}
CASES = [case for family in FAMILIES.values() for case in family]
