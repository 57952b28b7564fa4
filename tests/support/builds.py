"""A pytest plugin that gives each test the build that it needs: compiled, or interpreted.

A process has one build, so `make test` runs pytest twice. Each run names its build with `--build`,
is refused on the other, and takes its own share of the tests. Without that option, the tests that
need the other build are skipped.
"""

import inspect
import pkgutil

import pytest

from floodmark.compiled import SWITCH, build_name, why_interpreted
from floodmark.compiled.modules import COMPILED_MODULES

_REMEDIES = {
    "compiled": f"run `make compile`, and leave {SWITCH} unset",
    "interpreted": f"set {SWITCH}=1",
}


def pytest_addoption(parser):
    parser.addoption(
        "--build",
        choices=list(_REMEDIES),
        help="insist on this build, and run only its share of the tests",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "compiled: needs the compiled build")
    config.addinivalue_line("markers", "interpreted: patches or fakes what is otherwise compiled")
    wanted = config.getoption("--build")
    if wanted and wanted != build_name():
        raise pytest.UsageError(f"{_description()} For --build={wanted}, {_REMEDIES[wanted]}.")
    if build_name() == "compiled":
        _refuse_patches(config)


def pytest_report_header():
    return _description()


def pytest_collection_modifyitems(config, items):
    if build := config.getoption("--build"):
        shares = {name: [] for name in _REMEDIES}
        for item in items:
            shares[_needed_by(item) or "compiled"].append(item)
        items[:] = shares.pop(build)
        config.hook.pytest_deselected(items=shares.popitem()[1])


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if (needed := _needed_by(item)) and needed != build_name():
        pytest.skip(f"needs the {needed} build: {_REMEDIES[needed]}, or use `make test`")


def _needed_by(item):
    return next((name for name in _REMEDIES if item.get_closest_marker(name)), None)


def _description():
    reason = why_interpreted()
    return f"Floodmark is interpreted, since {reason}" if reason else "Floodmark is compiled."


def _refuse_patches(config):
    """Compiled code calls past a patch, so a test could pass without having tested anything."""
    original = pytest.MonkeyPatch.setattr

    def checked(self, target, *arguments, **options):
        is_path = isinstance(target, str)
        owner = pkgutil.resolve_name(target.rpartition(".")[0]) if is_path else target
        if _module_of(owner) in COMPILED_MODULES:
            pytest.fail(f"{owner!r} is compiled, so mark this test `interpreted`.")
        return original(self, target, *arguments, **options)

    patch = pytest.MonkeyPatch()
    patch.setattr(pytest.MonkeyPatch, "setattr", checked)
    config.add_cleanup(patch.undo)


def _module_of(owner):
    """An instance needs no check: a compiled one refuses a patch of a method by itself."""
    if inspect.ismodule(owner):
        return owner.__name__
    return owner.__module__ if inspect.isclass(owner) else None
