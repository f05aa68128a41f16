"""Found by the processes that a script starts, where nothing has called `install` yet."""

import importlib
import sys

from nnlayers.compat import install

del sys.modules[__name__]
install()
importlib.import_module(__name__)
