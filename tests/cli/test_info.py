import os
import re
import subprocess
import sys

import numpy as np

import nnlayers as nn
from nnlayers.cli.main import main


def test_versions_and_contexts(capsys):
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    assert nn.__version__ in text and f"numpy {np.__version__}" in text
    assert re.search(r"numpy +works\n +cpu +works\n", text)
    assert re.search(r"cuda +(works|unavailable: .*install)", text)


def test_a_missing_compiler_comes_with_its_remedy(tmp_path):
    environment = os.environ | {"CC": "no-such-compiler", "NNLAYERS_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "nnlayers", "info"]
    text = subprocess.check_output(command, env=environment, text=True)
    assert re.search(r"cpu +unavailable: CC names no-such-compiler.*pip install", text)
    assert f"{tmp_path}, 0 entries" in text
