"""The import rules of docs/architecture.md."""

import ast
import graphlib

import pytest
from processes import ROOT, script

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("bridge", "jax_moe")
    for path in (ROOT / package).rglob("*.py")
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in FILES else node.module
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "import_module":
            yield from (arg.value for arg in node.args if isinstance(arg, ast.Constant))


IMPORTS = {module: set(imports_of(path)) for module, path in FILES.items()}


def within(name, packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


@pytest.mark.parametrize(
    ("package", "homes"),
    [
        ("torch", ["bridge"]),
        ("jax_moe", ["jax_moe"]),
        ("triton_kernels", ["bridge.ogs", "bridge.triton_hopper", "bridge.triton_mxfp4"]),
        ("deep_ep", ["bridge.deepep"]),
        ("jax.experimental.buffer_callback", ["bridge.primitive"]),
        ("jax._src", ["bridge.rendezvous", "jax_moe.attention.cudnn"]),
        ("openai_harmony", ["jax_moe.harmony"]),
        (
            "jax_moe.engine",
            [f"jax_moe.{name}" for name in ("engine", "llm", "generation", "completion", "server", "bench", "cli")],
        ),
        ("jax_moe.server", ["jax_moe.server", "jax_moe.bench", "jax_moe.cli"]),
        ("jax_moe.cli", ["jax_moe.cli", "jax_moe.__main__"]),
    ],
)
def test_who_may_import(package, homes):
    users = [module for module, names in IMPORTS.items() if any(within(name, [package]) for name in names)]
    assert users and not [module for module in users if not within(module, homes)]


def test_no_cycle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) > len(FILES)


def test_the_scheduler_and_the_command_line_need_neither_jax_nor_torch():
    code = "import sys, jax_moe.cli, jax_moe.engine.scheduler; print({'jax', 'torch', 'aiohttp'} & set(sys.modules))"
    assert script(code) == "set()\n"
