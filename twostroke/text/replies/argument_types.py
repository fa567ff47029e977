"""What types an argument's schema allows. A string that is written with no quotes cannot be read without knowing."""

from twostroke.text.schemas import Schema, by_type, constraints, referred_to

_DEEPEST = 100  # schemas that lead one to the next. Past that, as in a cycle, a schema adds no type.


class ArgumentTypes:
    """Unlike `alternatives`, it keeps only the types, so any keyword may stand beside one that it follows."""

    def __init__(self, root: Schema, key: str) -> None:
        self.listed: set[str] = set()  # the strings that an enum or a const names
        self._root = root
        self._known: dict[int, set[str]] = {}  # by a schema's id: references reach one many times
        holder = root if "properties" in root else referred_to(root.get("$ref"), root)
        properties = holder.get("properties") if isinstance(holder, dict) else None
        if isinstance(properties, dict) and key in properties:
            schema = properties[key]
        else:
            schema = root.get("additionalProperties") or None
        self.allowed = self._types(schema, 0)

    def _types(self, schema: object, depth: int) -> set[str]:
        if depth > _DEEPEST:
            return set()
        if id(schema) in self._known:
            return self._known[id(schema)]
        self._known[id(schema)] = set()
        own = constraints(schema)
        types = self._own_types(own)
        for choices in self._choices(own):
            of_any: set[str] = set()
            for choice in choices:
                of_any |= self._types(choice, depth + 1)
            types &= of_any
        self._known[id(schema)] = types
        return types

    def _own_types(self, schema: Schema) -> set[str]:
        types = set()
        for each in by_type(schema):
            types.add(str(each["type"]))
            if each["type"] == "string":
                self.listed.update(each.get("enum", ()))
        if "number" in types:
            types.add("integer")
        return types

    def _choices(self, schema: Schema) -> list[list[object]]:
        """A value must fit one schema of each list."""
        lists = [schema[name] for name in ("anyOf", "oneOf") if isinstance(schema.get(name), list)]
        if isinstance(schema.get("allOf"), list):
            lists += [[each] for each in schema["allOf"]]
        if "$ref" in schema:
            lists.append([referred_to(schema["$ref"], self._root)])
        return lists
