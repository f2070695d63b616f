"""The fields of Chakra's protobuf messages that we read, declared for the protobuf library."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Field = descriptor_pb2.FieldDescriptorProto

# An attribute holds one value; writers differ in the integer type that they choose.
VALUE_FIELDS = {
    7: Field.TYPE_INT32,
    9: Field.TYPE_INT64,
    11: Field.TYPE_UINT32,
    13: Field.TYPE_UINT64,
    15: Field.TYPE_SINT32,
    17: Field.TYPE_SINT64,
    19: Field.TYPE_FIXED32,
    21: Field.TYPE_FIXED64,
    23: Field.TYPE_SFIXED32,
    25: Field.TYPE_SFIXED64,
    27: Field.TYPE_BOOL,
    29: Field.TYPE_STRING,
}


def _declare() -> tuple[Any, Any]:
    def one(name: str, number: int, kind: Any, **more: Any) -> Any:
        return Field(name=name, number=number, type=kind, **more)

    def many(name: str, number: int, kind: Any, **more: Any) -> Any:
        return one(name, number, kind, label=Field.LABEL_REPEATED, **more)

    def message(name: str, number: int, type_name: str, declare: Any = many) -> Any:
        return declare(name, number, Field.TYPE_MESSAGE, type_name=f".{type_name}")

    file = descriptor_pb2.FileDescriptorProto(name="chakra.proto", syntax="proto3")
    values = [one(f"value_{n}", n, kind, oneof_index=0) for n, kind in VALUE_FIELDS.items()]
    values.append(one("value_28", 28, Field.TYPE_MESSAGE, type_name=".Flags", oneof_index=0))
    file.message_type.add(name="Flags", field=[many("values", 1, Field.TYPE_BOOL)])
    attribute = file.message_type.add(
        name="Attribute", field=[one("name", 1, Field.TYPE_STRING), *values]
    )
    attribute.oneof_decl.add(name="value")
    file.message_type.add(name="Arguments", field=[one("values", 1, Field.TYPE_STRING)])
    file.message_type.add(
        name="Metadata",
        field=[one("version", 1, Field.TYPE_STRING), message("attributes", 2, "Attribute")],
    )
    file.message_type.add(
        name="Node",
        field=[
            one("id", 1, Field.TYPE_UINT64),
            one("name", 2, Field.TYPE_STRING),
            one("type", 3, Field.TYPE_INT32),
            many("control_dependencies", 4, Field.TYPE_UINT64),
            many("data_dependencies", 5, Field.TYPE_UINT64),
            one("duration_us", 7, Field.TYPE_UINT64),
            message("inputs", 8, "Arguments", one),
            message("outputs", 9, "Arguments", one),
            message("attributes", 10, "Attribute"),
        ],
    )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    metadata, node = map(pool.FindMessageTypeByName, ("Metadata", "Node"))
    return message_factory.GetMessageClass(metadata), message_factory.GetMessageClass(node)


Metadata, ChakraNode = _declare()


def attributes(message: Any) -> dict[str, Any]:
    return {
        attribute.name: getattr(attribute, field)
        for attribute in message.attributes
        if (field := attribute.WhichOneof("value"))
    }
