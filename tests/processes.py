"""Running Python in a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent


def environment(**changes):
    path = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    return {name: value for name, value in (os.environ | {"PYTHONPATH": path} | changes).items() if value is not None}


def python(*args, prefix=(), **env):
    command = [*prefix, sys.executable, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, env=environment(**env), timeout=600, check=False)


def script(code, *args, **options):
    """Returns what the code printed; it must succeed."""
    result = python("-c", textwrap.dedent(code), *args, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout
