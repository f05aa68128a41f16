"""The example and the manual's page run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

ROOT = Path(__file__).parents[2]


def test_the_example_trains_the_model_and_the_layers_parameter():
    command = [sys.executable, ROOT / "examples/in_pytorch.py", "--epochs", "2"]
    output = subprocess.check_output(command, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert float(re.search(r"test accuracy ([\d.]+)%", output)[1]) >= 90
    low, high = map(float, re.search(r"began at 1: (\S+) to (\S+)", output).groups())
    assert high - low > 0.02


def test_the_pages_code_runs(tmp_path):
    page = (ROOT / "docs/pytorch.md").read_text(encoding="utf-8")
    blocks = re.findall(r"^```py\n(.*?)^```", page, re.M | re.S)
    assert blocks
    script = tmp_path / "page.py"
    script.write_text("\n".join(blocks), encoding="utf-8")
    subprocess.run([sys.executable, script], check=True)
