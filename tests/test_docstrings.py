"""Everything in the API reference has a docstring with its arguments, and an example that runs.

A method's example goes on from its class's, and a plot's from that of `evofit.report`.
"""

import doctest
import inspect
import pkgutil
import re
import runpy
from copy import deepcopy
from pathlib import Path

import pytest

import evofit as ef

DOCS = Path(__file__).parents[1] / "docs"
is_public = runpy.run_path(str(DOCS / "conf.py"))["is_public"]
REFERENCE = "".join(page.read_text("utf-8") for page in sorted(DOCS.glob("reference/*.rst")))
# A name; "()" if users never call it themselves; and an option if its members are shown.
ENTRIES = {
    name: (not never_called, bool(option))
    for name, never_called, option in re.findall(r":: ([\w.]+)(\(\))?\n( +:)?", REFERENCE)
}


def list_public_members(name):
    found = inspect.getmembers(pkgutil.resolve_name(name)) if ENTRIES[name][1] else []
    return {f"{name}.{key}": member for key, member in found if is_public(key, member)}


def find_undocumented_arguments(function):
    section = re.search(r"^Args:\n((?: .*\n?)+)", inspect.getdoc(function), re.MULTILINE)
    described = re.findall(r"^    (\w[\w, ]*):", section[1] if section else "", re.MULTILINE)
    arguments = inspect.signature(function).parameters.keys() - {"self"}
    return arguments - set(", ".join(described).split(", "))


def test_every_public_name_is_in_the_reference():
    assert {f"evofit.{name}" for name in ef.__all__} <= ENTRIES.keys()


@pytest.mark.parametrize("entry", ENTRIES)
def test_docstrings_have_every_argument_and_an_example(entry):
    for name, member_object in {
        entry: pkgutil.resolve_name(entry),
        **list_public_members(entry),
    }.items():
        assert member_object.__doc__, name
        if callable(member_object):
            assert ">>> " in member_object.__doc__, name
            is_called = name != entry or (ENTRIES[entry][0] and member_object is not ef.EvofitError)
            assert not (is_called and find_undocumented_arguments(member_object)), name


def run_example(name, member_object, names):
    """The names that the example leaves behind."""
    example = doctest.DocTestParser().get_doctest(member_object.__doc__, names, name, None, None)
    assert not doctest.DocTestRunner(verbose=False).run(example, clear_globs=False).failed, name
    return example.globs


@pytest.mark.parametrize("entry", ENTRIES)
def test_docstring_examples_pass(entry, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_example(entry, pkgutil.resolve_name(entry), {})
    for name, member in list_public_members(entry).items():
        # Each gets a model of its own, since it may refit or change it.
        own = {key: deepcopy(x) if hasattr(x, "fit") else x for key, x in names.items()}
        run_example(name, member, own)
