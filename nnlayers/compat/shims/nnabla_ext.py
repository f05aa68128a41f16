"""Found by the processes that a script starts, where nothing has called `install` yet."""

import importlib
import sys

from nnlayers.compat import install
from nnlayers.compat.old_numpy import restore_numpy_names

del sys.modules[__name__]
install()
restore_numpy_names()
importlib.import_module(__name__)
