"""The few fields of Paddle's protobuf messages that describe tensors.

The classes are built at run time in a private pool: generated code would tie users to one protobuf version,
and the default pool would clash with Paddle's own messages.
"""

from functools import cache
from typing import Any

from asynctensor._errors import FormatError

# Per message: (field, number, type, whether it repeats). Enums are read as int32, so that an unknown code
# can be reported, and names as bytes, since runtimes disagree on what to do with bad UTF-8.
_MESSAGES = {
    "TensorDesc": [("data_type", 1, "int32", False), ("dims", 2, "int64", True)],
    "DenseTensorDesc": [("tensor", 1, "TensorDesc", False)],
    "VarType": [("kind", 1, "int32", False), ("dense", 3, "DenseTensorDesc", False)],
    "VarDesc": [("name", 1, "bytes", False), ("type", 2, "VarType", False), ("persistable", 3, "bool", False)],
    "BlockDesc": [("vars", 3, "VarDesc", True)],
    "ProgramDesc": [("blocks", 1, "BlockDesc", True)],
}


def new_message(name: str, **fields: object) -> Any:
    return _classes()[name](**fields)


def parse_message(name: str, data: bytes, what: str) -> Any:
    from google.protobuf.message import DecodeError

    message = new_message(name)
    try:
        message.ParseFromString(data)
    except DecodeError:
        raise FormatError(f"{what} has a damaged Paddle {name} of {len(data)} bytes") from None
    return message


@cache
def _classes() -> dict[str, Any]:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="paddle.proto", package="paddle", syntax="proto2")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, number, type_name, repeats in fields:
            label = kinds.LABEL_REPEATED if repeats else kinds.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=number, label=label)
            if type_name in _MESSAGES:
                field.type = kinds.TYPE_MESSAGE
                field.type_name = f".paddle.{type_name}"
            else:
                field.type = kinds.Type.Value(f"TYPE_{type_name.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"paddle.{name}")) for name in _MESSAGES}
