"""docs/api.md has one row for each public name, and what a row shows is what the code has."""

import enum
import inspect
import re

import zlink_trio as zl
from tests.support.processes import ROOT
from zlink_trio import connector, http_client, testing

PUBLIC = {
    name: getattr(module, name)
    for module in (zl, connector, http_client, testing)
    for name in module.__all__
}


def rows():
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    found = re.findall(r"^\| `(.+?)` \|.*\|(.*)\|$", page, re.MULTILINE)
    return [(head, re.findall("`(.+?)`", members)) for head, members in found]


def name_in(form):
    return re.search(r"(\w+)(\(|$)", form)[1]


def members_of(cls):
    if issubclass(cls, enum.Enum):
        return list(cls.__members__)
    names = []
    for owner in cls.__mro__:
        if owner.__module__.startswith("zlink_trio"):
            names += [*inspect.get_annotations(owner), *vars(owner)]
            if inspect.isfunction(init := vars(owner).get("__init__")) and not owner.__dict__.get(
                "__attrs_attrs__"
            ):
                names += re.findall(r"self\.(\w+)(?::.*)? = ", inspect.getsource(init))
    return [name for name in dict.fromkeys(names) if not name.startswith("_")]


def call_form(name, cls=None):
    """How the page writes a name: ``await find(id, timeout=)`` for a function, else bare."""
    value = PUBLIC[name] if cls is None else getattr(cls, name, None)
    if name.startswith("on_") and cls in (zl.Spot, zl.EntrySpot, zl.Actor):
        return name
    if not (inspect.isfunction(value) or inspect.ismethod(value)):
        return name
    signature = inspect.signature(value)
    shown = [
        {each.VAR_KEYWORD: "**", each.VAR_POSITIONAL: f"*{each.name}"}.get(each.kind)
        or each.name + "=" * (each.default is not each.empty)
        for each in signature.parameters.values()
        if each.name != "self" and (each.name, each.kind) != ("method", each.POSITIONAL_ONLY)
    ]
    waits = inspect.iscoroutinefunction(value) or str(signature.return_annotation).startswith(
        ("Awaitable", "Coroutine")
    )
    return f"{'await ' * waits}{name}({', '.join(shown)})"


def test_each_public_name_has_one_row():
    assert sorted(name_in(head) for head, _ in rows()) == sorted(PUBLIC)


def test_each_row_agrees_with_the_code():
    for head, members in rows():
        name = name_in(head)
        assert head == call_form(name)
        value = PUBLIC[name]
        listed = [name_in(member) for member in members]
        if members:
            assert [each for each in listed if each not in members_of(value)] == [], name
            assert members == [call_form(each, value) for each in listed], name
            if issubclass(value, enum.Enum):
                assert listed == members_of(value)
