"""The mapping between a stored type and the class that implements it today."""

import pkgutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

State = dict[str, Any]


@dataclass(frozen=True)
class Codec:
    """Converts instances of `cls` to and from the stored type `name`.

    `name` and the keys of `attributes` are the format, and never change. To rename a class or an attribute,
    change `cls` or a value of `attributes`.

    Attributes:
        cls: a class, or its "module:Class" name if the module is slow to import.
        attributes: the attribute name for each stored key.
    """

    name: str
    cls: type | str
    attributes: Mapping[str, str]

    @property
    def class_name(self) -> str:
        """The name of `cls`, as "module:Class"."""
        return self.cls if isinstance(self.cls, str) else get_class_name(self.cls)

    def to_state(self, instance: object) -> State:
        """Return the stored keys and values of `instance`. An attribute without a key is an error."""
        return self._rename_attributes(vars(instance))

    def from_state(self, state: State) -> Any:
        """Return the instance that `state` describes. A missing or unknown key is a ValueError."""
        check_keys(self.name, state, self.attributes)
        instance: Any = object.__new__(pkgutil.resolve_name(self.class_name))
        vars(instance).update({attribute: state[key] for key, attribute in self.attributes.items()})
        return instance

    def _rename_attributes(self, values: Mapping[str, Any]) -> State:
        check_keys(self.class_name, values, self.attributes.values())
        return {key: values[attribute] for key, attribute in self.attributes.items()}


def get_class_name(cls: type) -> str:
    """Return the name of `cls` in the form that `pkgutil.resolve_name` takes."""
    return f"{cls.__module__}:{cls.__qualname__}"


def check_keys(type_name: str, actual: Collection[str], expected: Collection[str]) -> None:
    """Raise a ValueError that names `type_name` unless the keys `actual` are exactly those `expected`."""
    if missing := sorted(set(expected) - set(actual)):
        raise ValueError(f"{type_name} lacks the keys {missing}")
    if unknown := sorted(set(actual) - set(expected)):
        raise ValueError(f"{type_name} has the unknown keys {unknown}")
