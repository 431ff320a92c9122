from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Options(_message.Message):
    __slots__ = ("pre_start_required", "has_preferred_allocation")
    PRE_START_REQUIRED_FIELD_NUMBER: _ClassVar[int]
    HAS_PREFERRED_ALLOCATION_FIELD_NUMBER: _ClassVar[int]
    pre_start_required: bool
    has_preferred_allocation: bool
    def __init__(self, pre_start_required: _Optional[bool] = ..., has_preferred_allocation: _Optional[bool] = ...) -> None: ...

class Registration(_message.Message):
    __slots__ = ("version", "socket_name", "resource", "options")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SOCKET_NAME_FIELD_NUMBER: _ClassVar[int]
    RESOURCE_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    version: str
    socket_name: str
    resource: str
    options: Options
    def __init__(self, version: _Optional[str] = ..., socket_name: _Optional[str] = ..., resource: _Optional[str] = ..., options: _Optional[_Union[Options, _Mapping]] = ...) -> None: ...

class Devices(_message.Message):
    __slots__ = ("devices",)
    class Device(_message.Message):
        __slots__ = ("id", "health")
        ID_FIELD_NUMBER: _ClassVar[int]
        HEALTH_FIELD_NUMBER: _ClassVar[int]
        id: str
        health: str
        def __init__(self, id: _Optional[str] = ..., health: _Optional[str] = ...) -> None: ...
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    devices: _containers.RepeatedCompositeFieldContainer[Devices.Device]
    def __init__(self, devices: _Optional[_Iterable[_Union[Devices.Device, _Mapping]]] = ...) -> None: ...

class Units(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, ids: _Optional[_Iterable[str]] = ...) -> None: ...

class Choices(_message.Message):
    __slots__ = ("containers",)
    CONTAINERS_FIELD_NUMBER: _ClassVar[int]
    containers: _containers.RepeatedCompositeFieldContainer[Units]
    def __init__(self, containers: _Optional[_Iterable[_Union[Units, _Mapping]]] = ...) -> None: ...

class Wishes(_message.Message):
    __slots__ = ("containers",)
    class Wish(_message.Message):
        __slots__ = ("available", "required", "size")
        AVAILABLE_FIELD_NUMBER: _ClassVar[int]
        REQUIRED_FIELD_NUMBER: _ClassVar[int]
        SIZE_FIELD_NUMBER: _ClassVar[int]
        available: _containers.RepeatedScalarFieldContainer[str]
        required: _containers.RepeatedScalarFieldContainer[str]
        size: int
        def __init__(self, available: _Optional[_Iterable[str]] = ..., required: _Optional[_Iterable[str]] = ..., size: _Optional[int] = ...) -> None: ...
    CONTAINERS_FIELD_NUMBER: _ClassVar[int]
    containers: _containers.RepeatedCompositeFieldContainer[Wishes.Wish]
    def __init__(self, containers: _Optional[_Iterable[_Union[Wishes.Wish, _Mapping]]] = ...) -> None: ...

class Grants(_message.Message):
    __slots__ = ("containers",)
    class Mount(_message.Message):
        __slots__ = ("container_path", "host_path", "read_only")
        CONTAINER_PATH_FIELD_NUMBER: _ClassVar[int]
        HOST_PATH_FIELD_NUMBER: _ClassVar[int]
        READ_ONLY_FIELD_NUMBER: _ClassVar[int]
        container_path: str
        host_path: str
        read_only: bool
        def __init__(self, container_path: _Optional[str] = ..., host_path: _Optional[str] = ..., read_only: _Optional[bool] = ...) -> None: ...
    class Grant(_message.Message):
        __slots__ = ("variables", "mounts")
        class VariablesEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: str
            def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
        VARIABLES_FIELD_NUMBER: _ClassVar[int]
        MOUNTS_FIELD_NUMBER: _ClassVar[int]
        variables: _containers.ScalarMap[str, str]
        mounts: _containers.RepeatedCompositeFieldContainer[Grants.Mount]
        def __init__(self, variables: _Optional[_Mapping[str, str]] = ..., mounts: _Optional[_Iterable[_Union[Grants.Mount, _Mapping]]] = ...) -> None: ...
    CONTAINERS_FIELD_NUMBER: _ClassVar[int]
    containers: _containers.RepeatedCompositeFieldContainer[Grants.Grant]
    def __init__(self, containers: _Optional[_Iterable[_Union[Grants.Grant, _Mapping]]] = ...) -> None: ...
