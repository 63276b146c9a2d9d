"""A JSON Schema of recipe files, for editors. It is derived from the schema's own classes."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from xlatrain.recipe.schema import Named, Recipe, Section
from xlatrain.recipe.values import (
    BY_NAME,
    FLAG_OR_PATTERNS,
    NUMBERS,
    OFF_IS_NULL,
    ONE_OR_MANY,
    PAIR,
    SWITCH,
)

# Which of 1e-3, 10_000 and `off` are text depends on the editor's version of YAML.
_SPELLED = {
    "integer": r"^\+?[0-9][0-9_]*((\.[0-9]*)?[eE]\+?[0-9]+)?$",
    "number": r"^[-+]?\.?[0-9][0-9_.]*([eE][-+]?[0-9]+)?$",
    "boolean": r"^([Yy]es|[Nn]o|[Oo]n|[Oo]ff)$",
}
_TRUTH = [{"type": "boolean"}, {"type": "string", "pattern": _SPELLED["boolean"]}]
_OTHER_WORDS: dict[Any, list[JsonSchemaValue]] = {
    SWITCH.func: _TRUTH,
    OFF_IS_NULL.func: [{"enum": [False, "no", "off"]}],
    BY_NAME: [{"type": "string"}, {"type": "array", "items": {"type": ["string", "object"]}}],
    FLAG_OR_PATTERNS: [{"type": "string"}],
    PAIR: [{"type": "string", "pattern": "^[^,]+,[^,]+$"}],
}


def json_schema() -> JsonSchemaValue:
    schema = Recipe.model_json_schema(schema_generator=_AsWritten)
    schema["properties"]["num_epochs"] = schema["properties"]["epochs"]
    return {"$schema": _AsWritten.schema_dialect, **schema, "title": "xlatrain recipe"}


class _AsWritten(GenerateJsonSchema):
    """pydantic describes values once they are read. This adds the short ways to write them."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        described, section = super().model_schema(schema), schema["cls"]
        if not issubclass(section, Named):
            return described
        # Any text may spell a built-in name, so the list is there for completion only.
        name = {"type": "string"} | ({"examples": [*section.builtins]} if section.builtins else {})
        described["properties"]["name"] |= name
        # Not `anyOf`, under which a validator would blame the section for one wrong key.
        return described | name | {"type": ["object", "string"]}

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        described, default = super().default_schema(schema), schema.get("default")
        if isinstance(default, Section):
            del described["default"]
        if isinstance(default, Section) or not (default or default is None):
            shown = {"default": described.pop("default")} if "default" in described else {}
            return self._either(described, {"type": "null"}) | shown
        return described

    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        described, reader = super().function_before_schema(schema), schema["function"]["function"]
        if reader in (ONE_OR_MANY.func, NUMBERS.func):
            return self._either(described, described["items"])
        return self._either(described, *_OTHER_WORDS.get(reader, ()))

    def function_wrap_schema(self, schema: Any) -> JsonSchemaValue:
        described, kind = (
            super().function_wrap_schema(schema),
            schema["function"]["function"].__self__,
        )
        if kind in _OTHER_WORDS:
            return self._either(described, *_OTHER_WORDS[kind])
        if not described:  # Python may pass any object here, but a file can only name one.
            return {"type": "string"}
        types = [choice.get("type") for choice in described.get("anyOf", [described])]
        as_text = ({"type": "string", "pattern": _SPELLED[t]} for t in types if t in _SPELLED)
        return self._either(described, *as_text)

    def _either(self, *choices: JsonSchemaValue) -> JsonSchemaValue:
        return self.get_union_of_schemas(list(choices))
