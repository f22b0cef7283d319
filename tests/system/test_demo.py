import re
import subprocess
import sys
from pathlib import Path


def test_demo_shows_one_graph_for_every_input():
    demo = Path(__file__).parents[2] / "examples" / "demo.py"
    done = subprocess.run([sys.executable, demo], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    counts = re.findall(r"(\d+) +(\d+)   (?:equal|same ValueError)", done.stdout)
    assert [after for _, after in counts] == ["1"] * 4
    assert int(counts[0][0]) > 1
