"""The rules of the package: which way imports point, what loads when, and what is public."""

import ast
import collections
import dataclasses
import importlib
import inspect
import re

import pytest
from support import ROOT, assert_same, needs_tensorflow, python, source

import jaxdata as jd
from jaxdata import ops
from jaxdata.ops.base import Op

LAYERS = [
    {"background", "errors", "lazy", "parallel"},
    {"plan", "io", "codecs", "cluster"},
    {"store"},
    {"data", "state", "stats"},
    {"writing"},
    {"ops", "formats"},
    {"stream", "splits", "copies", "indexable"},
    {"host", "device"},
    {"run"},
    {"pipeline"},
    {"federated", "datasets", "results"},
    {"recipes"},
    {"cli", "__init__"},
    {"__main__", "scripts"},
]
_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names}
MODULES = ("ops", "stats", "splits", "federated", "recipes")
PUBLIC = ["jaxdata", *(f"jaxdata.{name}" for name in MODULES)]
PUBLIC.append(pytest.param("jaxdata.datasets", marks=needs_tensorflow))
# Python's own library uses these names for things that are public.
NOT_PRIVATE = {
    "_current_frames",
    "_replace",
    "_fields",
    "_asdict",
    "_make",
    "_exit",
    "_register_atexit",
}


def packages():
    """The parsed files of each package. A module at the top counts as a package of its own."""
    found = {}
    for file in (*ROOT.glob("jaxdata/**/*.py"), *ROOT.glob("scripts/**/*.py")):
        top, below = file.relative_to(ROOT).parts[:2]
        name = top if top == "scripts" else below.removesuffix(".py")
        found.setdefault(name, {})[str(file.relative_to(ROOT))] = ast.parse(file.read_text())
    return found


def imports(tree):
    """Yields the parts of every dotted name that is imported from jaxdata, after "jaxdata"."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "Imports are absolute."
            for alias in node.names:
                top, *parts = ".".join(
                    filter(None, [getattr(node, "module", ""), alias.name])
                ).split(".")
                if top == "jaxdata" and parts:
                    yield parts


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NOT_PRIVATE


def foreign_privates(package, trees):
    """The private names that a package uses, but that belong to another."""
    nodes = [node for tree in trees for node in ast.walk(tree)]
    own = {node.name for node in nodes if isinstance(node, _DEFINITIONS)}
    stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    own |= {node.id for node in stored if isinstance(node, ast.Name)}
    own |= {
        n.attr for n in stored if isinstance(n, ast.Attribute) and ast.unparse(n.value) == "self"
    }
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            used.add(str(getattr(node.args[1], "value", "")))
    imported = {
        p for tree in trees for parts in imports(tree) if parts[0] != package for p in parts
    }
    return sorted(filter(is_private, (used - own) | imported))


def decisions_by_name(tree):
    """The expressions that compare or search the name of an op."""
    shows_op = re.compile(r"\b((\w+_)?op\.(name|describe|make\.__name__)|(repr|str)\((\w+_)?op\))")
    tests = ("startswith", "endswith", "find", "match", "search", "fullmatch")
    for node in ast.walk(tree):
        is_test = isinstance(node, ast.Call) and getattr(node.func, "attr", None) in tests
        subject = node.subject if isinstance(node, ast.Match) else node
        if (is_test or isinstance(node, ast.Compare | ast.Match)) and shows_op.search(
            ast.unparse(subject)
        ):
            yield ast.unparse(subject)


def test_imports_point_one_way():
    for own, trees in packages().items():
        for file, tree in trees.items():
            for used, *_ in imports(tree):
                rank = RANK.get(used, RANK["__init__"])
                assert used == own or rank < RANK[own], f"{file} imports {used}"


def test_no_package_uses_the_private_names_of_another():
    found = {name: foreign_privates(name, trees.values()) for name, trees in packages().items()}
    assert {name: names for name, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "code, names",
    [
        ("source._table.views", ["_table"]),
        ("source._table = None", ["_table"]),
        ("getattr(source, '_table')", ["_table"]),
        ("from jaxdata.ops._math import window", ["_math"]),
        ("from jaxdata.data.source import _image_sizes", ["_image_sizes"]),
        ("def _table_of(): pass\nsource._table", ["_table"]),
        ("self._table = 1\nother._table\nfrom jaxdata.host.steps import _x", []),
    ],
)
def test_the_check_for_private_names_finds_them(code, names):
    assert foreign_privates("host", [ast.parse(code)]) == names


def shared_type_names(trees):
    """The names of classes and type aliases that are defined twice. A leading `_` is ignored."""
    files = collections.defaultdict(list)
    for file, tree in trees.items():
        names = [node.name for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
        targets = (x for node in tree.body if isinstance(node, ast.Assign) for x in node.targets)
        names += [x.id for x in targets if re.fullmatch(r"_?[A-Z][a-z]\w*", ast.unparse(x))]
        for name in names:
            files[name.lstrip("_")].append(file)
    return {name: found for name, found in files.items() if len(found) > 1}


def test_no_two_types_share_a_name():
    found = packages()
    del found["scripts"]
    assert shared_type_names({k: x for trees in found.values() for k, x in trees.items()}) == {}
    planted = {"a": "class Part: pass", "b": "class _Part: pass", "c": "Part = Other = int"}
    trees = {file: ast.parse(code) for file, code in planted.items()}
    assert shared_type_names(trees) == {"Part": ["a", "b", "c"]}


def test_no_code_tests_the_name_of_an_op():
    trees = (tree for found in packages().values() for tree in found.values())
    assert [text for tree in trees for text in decisions_by_name(tree)] == []
    for planted in ("op.name.startswith('mixup(')", "'flip' in repr(op)", "first_op.name == x"):
        assert list(decisions_by_name(ast.parse(planted))) == [planted]


def test_ops_work_and_are_refused_under_any_name(monkeypatch):
    def batch():
        host = [ops.pad_crop(1), ops.only(0, ops.flip()), ops.resize(4)]
        device = [ops.aug_splits(2, [ops.cutout(2)]), ops.mixup(num_classes=10)]
        pipeline = jd.Pipeline(source(9), batch_size=4, host=host, device=device)
        return pipeline.on_device(pipeline.batch_at(0))

    expected = batch()
    for name in ("mixup(", "flip()"):
        monkeypatch.setattr(Op, "describe", lambda self, version=2, name=name: name)
        assert_same(batch(), expected)
        with pytest.raises(ValueError, match="changes the label"):
            ops.aug_splits(2, [ops.one_hot(3)])


@pytest.mark.programs
def test_all_but_streams_works_without_tensorflow_and_without_warnings():
    program = """if True:
        import sys
        sys.modules["tensorflow"] = sys.modules["tensorflow_datasets"] = None
        import jax, jaxdata as jd
        pipeline = jd.recipes.mnist("sample", batch_size=4)
        words = [jd.ops.pad_to("txt", 3), jd.ops.numpy(lambda rng, example: example)]
        assert jd.Pipeline(jd.from_arrays(txt=["a"]), batch_size=1, host=words).batch_at(0)
        assert not jax._src.xla_bridge.backends_are_initialized()  # For jax.distributed.
        batch = pipeline.on_device(pipeline.batch_at(0))
        assert (pipeline.resident().batch_at(0)["image"] == batch["image"]).all()
        next(jd.prefetch([batch]))
        try:
            pipeline.as_numpy()
        except ImportError as error:
            print(error)
    """
    assert "resident()" in python("-W", "error::DeprecationWarning", "-c", program).stdout


def public_names(module_name):
    """Yields each public name of a module and of its classes, with its value."""
    module = importlib.import_module(module_name)
    for name in module.__all__:
        yield name, (value := getattr(module, name))
        for member in vars(value) if inspect.isclass(value) else ():
            is_field = dataclasses.is_dataclass(value) and member in value.__annotations__
            if not member.startswith("_"):
                yield member, None if is_field else getattr(value, member)


def names_in_code(text):
    """The whole names that a page has between backticks, outside its examples."""
    prose = re.sub(r"^```.*?^```", "", text, flags=re.DOTALL | re.MULTILINE)
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", prose))))


@pytest.mark.parametrize("module", PUBLIC)
def test_every_public_name_is_in_the_manual(module):
    page = {"jaxdata.ops": "ops.md", "jaxdata.datasets": "moving.md"}.get(module, "api.md")
    known = names_in_code((ROOT / "docs" / page).read_text())
    assert [name for name, _ in public_names(module) if name not in known] == []
    assert len(jd.__all__) <= 25


def test_a_name_within_another_or_in_prose_does_not_count_as_documented():
    assert names_in_code("Turn it on, only once: `pad_crop(size)`.") == {"pad_crop", "size"}


@pytest.mark.parametrize("module", PUBLIC)
def test_every_public_function_documents_its_arguments_and_result(module):
    faults = []
    for name, value in public_names(module):
        if not (inspect.isfunction(value) or inspect.isclass(value) or isinstance(value, property)):
            continue
        text = inspect.getdoc(value) or ""
        # Users get objects of these classes from other calls, and never build one.
        is_built = name not in ("Source", "Stream", "Resident", "Clients", "DataError")
        parameters = inspect.signature(value).parameters if callable(value) and is_built else ()
        listed = re.search(r"^(Args|Attributes):\n((  .*\n?)+)", text, re.MULTILINE)
        names = re.findall(r"^  \**(\w+): ", listed[2] if listed else "", re.MULTILINE)
        missing = [p for p in parameters if p != "self" and p not in names]
        missing += ["Returns"] * (inspect.isfunction(value) and "\nReturns:\n" not in text)
        faults += [(name, missing)] if missing or not text else []
    assert faults == []
