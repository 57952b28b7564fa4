"""mypyc lays out a class wrongly if its base is interpreted, and the collector then crashes."""

import enum
import importlib
from typing import Protocol

from floodmark.compiled.modules import COMPILED_MODULES
from floodmark.protocol.errors import KafkaError
from floodmark.protocol.schema import Message

#: A class with one of these as its base is left interpreted, or else laid out correctly.
KNOWN_BASES = (object, Exception, tuple, Protocol, enum.IntEnum)


def has_sound_bases(kind):
    if issubclass(kind, Message):
        return not kind.__dictoffset__  # It has one only if no decorator kept it interpreted.
    return all(b in KNOWN_BASES or b.__module__ in COMPILED_MODULES for b in kind.__bases__)


def test_no_compiled_class_has_an_interpreted_base():
    members = [m for name in COMPILED_MODULES for m in vars(importlib.import_module(name)).values()]
    classes = [m for m in members if isinstance(m, type) and m.__module__ in COMPILED_MODULES]
    assert len(classes) > 50
    assert [kind for kind in classes if not has_sound_bases(kind)] == []
    assert not has_sound_bases(type("Refusal", (KafkaError,), {}))
