"""The import rules of docs/architecture.md."""

import ast
import graphlib
import importlib

import pytest

from tests.support.processes import ROOT, script

# From the bottom up. A part may import from itself and from the rows above it.
LAYERS = [
    ["bridge.spec", "bridge.interop"],
    ["bridge.kernels", "bridge.exchange"],
    ["bridge.experts"],
    ["bridge"],
    ["bridge.tools"],
    ["jax_moe.validation", "jax_moe.textfile", "jax_moe.version"],
    ["jax_moe.config", "jax_moe.sampling_params", "jax_moe.lora_request", "jax_moe.outputs", "jax_moe.vllm_arguments"],
    ["jax_moe.text", "jax_moe.distributed"],
    ["jax_moe.ops"],
    ["jax_moe.model"],
    ["jax_moe.checkpoint"],
    ["jax_moe.engine"],
    ["jax_moe.frontend"],
    ["jax_moe.llm", "jax_moe.chat_encoder", "jax_moe.server", "jax_moe.tinker"],
    ["jax_moe"],
    ["jax_moe.tools"],
    ["jax_moe.cli"],
    ["jax_moe.__main__"],
]
# Libraries that are heavy, unstable or private, and the only modules that may import each.
HOMES = {
    "torch": ["bridge"],
    "triton": [
        "bridge.kernels",
        "bridge.tools",
        "jax_moe.ops.launch",
        "jax_moe.ops.attention.kernels",
        "jax_moe.ops.invariant",
        "jax_moe.ops.screen",
    ],
    "triton_kernels": ["bridge.kernels", "bridge.tools.vllm_routing"],
    "deep_ep": ["bridge.exchange.deepep"],
    "jax.experimental.buffer_callback": ["bridge.interop.custom_call"],
    "jax._src": ["bridge.exchange.rendezvous", "jax_moe.ops.launch"],
    "tinker": ["jax_moe.tinker", "jax_moe.tools.bench.training.tinker"],
    "openai_harmony": ["jax_moe.text"],
    "llguidance": ["jax_moe.text", "jax_moe.engine.constraints"],
}
HOST_ONLY = ["jax_moe.cli", "jax_moe.text.prompts", "jax_moe.engine.scheduling.scheduler"]

LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("bridge", "jax_moe")
    for path in (ROOT / package).rglob("*.py")
}
TREES = {module: ast.parse(path.read_text()) for module, path in FILES.items()}


def imports_of(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in FILES else node.module
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "import_module":
            yield from (arg.value for arg in node.args if isinstance(arg, ast.Constant))


IMPORTS = {module: set(imports_of(tree)) for module, tree in TREES.items()}


def within(name, packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def part_of(module):
    return ".".join(module.split(".")[:2])


def test_imports_follow_the_layers():
    assert set(map(part_of, FILES)) == set(LEVELS)
    wrong = [
        f"{module} imports {name}"
        for module, names in IMPORTS.items()
        for name in names & FILES.keys()
        if part_of(name) != part_of(module) and LEVELS[part_of(name)] >= LEVELS[part_of(module)]
    ]
    assert not wrong


def test_no_cycle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) > len(FILES)


@pytest.mark.parametrize("library", HOMES)
def test_a_library_stays_in_its_home(library):
    users = [module for module, names in IMPORTS.items() if any(within(name, [library]) for name in names)]
    assert users
    assert not [module for module in users if not within(module, HOMES[library])]


def test_only_the_tools_reach_inside_the_bridges_packages():
    inner = [
        (module, name)
        for module, names in IMPORTS.items()
        if within(module, ["jax_moe"]) and not within(module, ["jax_moe.tools"])
        for name in names
        if within(name, ["bridge"]) and not within(name, ["bridge.tools"]) and name != part_of(name)
    ]
    for module, name in inner:
        package, _, attribute = name.rpartition(".")
        assert attribute in getattr(importlib.import_module(package), "__all__", ()), f"{module} imports {name}"


def test_no_module_shadows_a_public_function():
    for package in map(importlib.import_module, ("bridge", "jax_moe")):
        exports = {f"{package.__name__}.{name}" for name in package.__all__}
        assert exports & FILES.keys() <= {"jax_moe.distributed"}


def test_the_front_end_needs_neither_jax_nor_torch():
    """Not even in an import that it makes only later."""
    code = "import sys, jax_moe.server.__main__; print(*sys.modules)"
    modules = set(script(code).split())
    assert not {"jax", "torch", "bridge"} & modules

    own = [module for module in modules & FILES.keys() if within(module, ["jax_moe.server", "jax_moe.text"])]
    assert not [name for module in own for name in IMPORTS[module] if within(name, ["jax", "torch", "bridge"])]


def test_host_code_needs_neither_jax_nor_torch():
    code = f"import sys, {', '.join(HOST_ONLY)}; print({{'jax', 'torch', 'aiohttp'}} & set(sys.modules))"
    assert script(code) == "set()\n"
