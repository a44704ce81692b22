"""Which record classes may be keys: those whose equality is that of their fields, now and after a restart."""

import dataclasses
from typing import Any

from .records import is_pydantic


def identity_of(cls: Any) -> tuple[str, list[str]]:
    """The name and the fields that tell its instances apart. Raises a TypeError if they may not."""
    # By field, whether it has a default other than None.
    fields: dict[str, bool]
    name = cls.__qualname__
    if dataclasses.is_dataclass(cls):
        options, missing = cls.__dataclass_params__, dataclasses.MISSING  # type: ignore[union-attr]
        generated = getattr(getattr(cls.__eq__, "__code__", None), "co_filename", None) == "<string>"
        frozen, by_fields = options.frozen, options.eq and generated
        fields = {
            each.name: each.default_factory is not missing or not (each.default is missing or each.default is None)
            for each in dataclasses.fields(cls)
            if each.compare
        }
    elif is_pydantic(cls):
        # `Box[int]` equals `Box`. Private and extra attributes count towards equality too.
        name = (cls.__pydantic_generic_metadata__["origin"] or cls).__qualname__
        hidden = cls.__private_attributes__ or cls.model_config.get("extra") == "allow"
        frozen, by_fields = cls.model_config.get("frozen"), cls.__eq__.__module__ == "pydantic.main" and not hidden
        fields = {key: not each.is_required() and each.default is not None for key, each in cls.model_fields.items()}
    else:
        from msgspec import NODEFAULT, Struct

        frozen, by_fields = cls.__struct_config__.frozen, cls.__struct_config__.eq and cls.__eq__ is Struct.__eq__
        defaults = zip(cls.__struct_fields__[::-1], cls.__struct_defaults__[::-1])
        fields = dict.fromkeys(cls.__struct_fields__, False)
        fields |= {key: default is not None and default is not NODEFAULT for key, default in defaults}
    refusal = f"a {name} cannot be a key, because"
    if not frozen:
        raise TypeError(f"{refusal} it can change: make the class frozen, or use a tuple of its fields")
    if not by_fields:
        raise TypeError(f"{refusal} its equality is not just that of its fields: use a tuple of those that count")
    if defaulted := [key for key, has_default in fields.items() if has_default]:
        # Stored keys would be given that default, and would then be looked for in another place.
        raise TypeError(
            f"{refusal} {defaulted[0]!r} has a default other than None, and may have been added since keys were "
            "stored: remove the default, or use a tuple of its fields"
        )
    return name, list(fields)
