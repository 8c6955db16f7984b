"""Validates a task's arguments and converts them to and from a payload.

Task and Call encode through it at enqueue, and the worker decodes through it before it calls the handler.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from inspect import Parameter
from typing import Any

import msgspec
from msgspec.structs import asdict

from django_flowq import json_codec
from django_flowq.exceptions import InvalidPayload, PayloadTooLarge, suggest_name
from django_flowq.values import codec, converters, decoding, descriptors, encoding, type_hints
from django_flowq.values.codec import Encoded
from django_flowq.values.conversions import Fetch, fetch_row, make_lazy_instance
from django_flowq.values.converters import ANY, Converter, Load
from django_flowq.values.descriptors import Descriptor


class UnknownArgument(InvalidPayload):
    """The task has no parameter with this name. Another deployed version of the code may have one."""


class OutdatedHandler(InvalidPayload):
    """A stored job uses an argument or class that this worker lacks, so it is retried for another worker."""


class Arguments:
    """A task's payload parameters. Annotations are resolved on first use, when forward references exist."""

    def __init__(self, task_name: str, parameters: list[Parameter], module: str) -> None:
        self._task_name = task_name
        self._module = module
        self._signature = inspect.Signature(parameters)
        self.parameters = {
            parameter.name: parameter
            for parameter in parameters
            if parameter.kind is not Parameter.VAR_KEYWORD
        }
        self.has_var_keyword = len(self.parameters) < len(parameters)
        self._positional = [
            parameter.name for parameter in parameters if parameter.kind <= Parameter.POSITIONAL_OR_KEYWORD
        ]
        self._var_positional_name = next(
            (parameter.name for parameter in parameters if parameter.kind is Parameter.VAR_POSITIONAL), None
        )
        self.required = frozenset(
            name
            for name, parameter in self.parameters.items()
            if parameter.default is parameter.empty and name != self._var_positional_name
        )
        self._defaults = {
            name: () if name == self._var_positional_name else parameter.default
            for name, parameter in self.parameters.items()
            if name not in self.required
        }
        # The argument names of the last valid call. Most calls repeat them and skip the check.
        self._checked_names: tuple[str, ...] | None = None
        self._subsets: dict[frozenset[str], Arguments] = {}

    def bind_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return `args` and `kwargs` as one dict keyed by parameter name."""
        if not args:
            return kwargs
        named = dict(zip(self._positional, args))  # noqa: B905  Passing strict= slows every enqueue.
        if extra := args[len(named) :]:
            if self._var_positional_name is None:
                raise self._build_error(f"it takes {len(named)} positional arguments, and got {len(args)}")
            named[self._var_positional_name] = list(extra)
        for name, value in kwargs.items():
            if name in named:
                raise self._build_error(f"argument {name!r} is given twice")
            named[name] = value
        return named

    def encode(self, arguments: Mapping[str, Any]) -> tuple[str, str | None]:
        """Return the payload and its type descriptor. Each argument must match its annotation."""
        if type(arguments) is not dict and not isinstance(arguments, Mapping):
            raise self._build_error(f"expected a dict of arguments by name, got {type(arguments).__name__}")
        if (names := tuple(arguments)) != self._checked_names:
            self._check_names(arguments)
            self._checked_names = names
        try:
            plain, fields = encoding.dump_fields(arguments, self._converter, True)
        except encoding.Unencodable as error:
            raise self._build_argument_error(error.path.pop(0), error) from None
        except RecursionError:
            self._check_values(arguments, codec.encode)
            raise self._build_error(json_codec.TOO_DEEP) from None
        return self._serialize(plain, Descriptor(descriptors.DICT, fields=fields) if fields else None)

    def encode_json(self, arguments: Any) -> str:
        """Return the payload for arguments that are already JSON, as from a request, form or schedule."""
        if not isinstance(arguments, dict):
            raise self._build_error(
                f"the payload must be an object of arguments by name, not {type(arguments).__name__}"
            )
        payload, _ = self._serialize(arguments, None)
        self.decode(payload, None, make_lazy_instance)
        return payload

    def encode_edit(self, arguments: dict[str, Any], stored: dict[str, Any], types: str | None) -> Encoded:
        """Like `encode_json`, for an edit of the payload `stored`. Its arguments keep their `types`."""
        kept_types = dict(zip(stored, descriptors.split(types, stored), strict=True))
        kept_types = {
            name: argument_types
            for name, argument_types in kept_types.items()
            if argument_types and name in arguments
        }
        unchanged = frozenset(name for name in kept_types if arguments[name] == stored[name])
        self.without_parameters(unchanged).encode_json(
            {name: value for name, value in arguments.items() if name not in unchanged}
        )
        for name in kept_types.keys() - unchanged:
            # Only the annotation determines who may select a row. See `has_models`.
            if descriptors.has_models(kept_types[name]):
                if not self._converter.get_member(name).has_models:
                    reason = "a model instance can be edited only if the annotation names its model"
                    raise self._build_error(f"argument {name!r}: {reason}")
                del kept_types[name]
        edited = Encoded(self._serialize(arguments, None)[0], descriptors.compose_dict(kept_types))
        self.decode(*edited, make_lazy_instance)
        return edited

    def decode(self, payload: str, types: str | None, fetch: Fetch = fetch_row) -> dict[str, Any]:
        """Return the arguments by name, with defaults for those that the payload omits."""
        try:
            loads = _compile_types(types, self._converter) if types else None
        except decoding.UnknownType as error:
            raise decoding.UnknownType(f"{self._task_name}: {error}.") from None
        if not loads and (decode := self._struct_decoder) and not json_codec.has_large_floats(payload):
            try:
                return asdict(decode(payload))
            except json_codec.ERRORS:
                pass
        return self._decode_by_argument(json_codec.decode(payload), loads or {}, fetch)

    def _decode_by_argument(
        self, arguments: dict[str, Any], loads: dict[str, Load], fetch: Fetch
    ) -> dict[str, Any]:
        self._check_names(arguments)
        members = self._converter.members
        for name, raw in arguments.items():
            converter = members.get(name, ANY)
            try:
                if name in loads:
                    arguments[name] = codec.load_described(loads[name], converter, raw, fetch)
                elif type(raw) not in converter.plain_types:
                    arguments[name] = converter.load(raw, fetch)
            except json_codec.ERRORS as error:
                raise self._build_argument_error(name, error) from None
        return self._defaults | arguments if self._defaults else arguments

    def without_parameters(self, names: frozenset[str]) -> Arguments:
        """Return the Arguments without the parameters `names`, whose values a workflow supplies later."""
        if names not in self._subsets:
            remaining = [
                parameter for parameter in self._signature.parameters.values() if parameter.name not in names
            ]
            self._subsets[names] = Arguments(self._task_name, remaining, self._module)
        return self._subsets[names]

    def check_known(self, name: str, error_class: type[InvalidPayload] = InvalidPayload) -> None:
        if name not in self.parameters and not self.has_var_keyword:
            suggestion = suggest_name(name, self.parameters)[:-1]
            raise error_class(f"{self._task_name}: it has no argument {name!r:.80}. {suggestion}.")

    def build_keyword_caller(self, func: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `func` to accept every argument by name, after any leading ones such as the context."""
        kinds = {parameter.kind for parameter in self.parameters.values()}
        if not kinds & {Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL}:
            return func

        def call(*leading_args: Any, **named: Any) -> Any:
            positional = [named.pop(name, self.parameters[name].default) for name in self._positional]
            return func(*leading_args, *positional, *named.pop(self._var_positional_name or "", ()), **named)

        return call

    @cached_property
    def has_models(self) -> bool:
        return any(converter.has_models for converter in self._converter.members.values())

    @cached_property
    def annotations(self) -> dict[str, Any]:
        annotations = {}
        for name, parameter in self.parameters.items():
            hint = (
                Any
                if parameter.annotation is parameter.empty
                else type_hints.resolve_annotation(parameter.annotation, self._module)
            )
            annotations[name] = list[hint] if name == self._var_positional_name else hint  # type: ignore[valid-type]
        return annotations

    @cached_property
    def _converter(self) -> Converter:
        members = {}
        for name, hint in self.annotations.items():
            converter = converters.compile_annotation(hint)
            is_nullable = self.parameters[name].default is None and converter is not ANY
            members[name] = converters.make_nullable(converter) if is_nullable else converter
        return Converter(members=members)

    @cached_property
    def _struct_decoder(self) -> Callable[[str], Any] | None:
        """A function that decodes a whole payload in one call, or None unless msgspec supports every
        annotation.

        Its errors do not name the argument.
        """
        if self.has_var_keyword or any(converter.is_custom for converter in self._converter.members.values()):
            return None
        fields: list[Any] = []
        for name, annotation in self.annotations.items():
            msgspec_type = type_hints.get_msgspec_type(annotation)
            if name in self.required:
                fields.append((name, msgspec_type))
            else:
                get_default = partial(self._defaults.__getitem__, name)
                fields.append((name, msgspec_type, msgspec.field(default_factory=get_default)))
        struct = msgspec.defstruct("Payload", fields, kw_only=True, forbid_unknown_fields=True)
        return msgspec.json.Decoder(struct).decode

    def _serialize(self, plain: dict[str, Any], descriptor: Descriptor | None) -> tuple[str, str | None]:
        try:
            return codec.serialize(plain, descriptor, "the payload")
        except codec.TooLarge as error:
            raise PayloadTooLarge(
                f"{self._task_name}: {error}. Store the data elsewhere and pass its key."
            ) from None
        except json_codec.ERRORS as error:
            self._check_values(plain, lambda value: json_codec.encode_strict([value]))
            raise self._build_error(f"the payload cannot be stored: {error}") from None

    def _check_values(self, arguments: Mapping[str, Any], check: Callable[[Any], object]) -> None:
        for name, value in arguments.items():
            try:
                check(value)
            except json_codec.ERRORS as error:
                raise self._build_argument_error(name, error) from None

    def _build_argument_error(self, name: str, error: Exception) -> InvalidPayload:
        reason = json_codec.TOO_DEEP if isinstance(error, RecursionError) else error
        return self._build_error(f"argument {name!r:.80}: {reason}")

    def _check_names(self, arguments: Mapping[str, Any]) -> None:
        if self.required <= arguments.keys() <= self.parameters.keys():
            return
        missing = sorted(self.required - arguments.keys())
        for name in arguments:
            if not isinstance(name, str):
                raise self._build_error(f"expected argument names as strings, got {name!r:.80}")
            # If a required argument is also missing, this is a typo or a rename, not a new parameter.
            self.check_known(name, InvalidPayload if missing else UnknownArgument)
        if missing:
            raise self._build_error(f"argument {missing[0]!r} is missing")

    def _build_error(self, reason: str) -> InvalidPayload:
        return InvalidPayload(f"{self._task_name}: {reason}.")


@codec.cache_by_types
def _compile_types(types: str, converter: Converter) -> dict[str, Load]:
    """Compile a decoder, by name, for each argument that its annotation alone would decode differently."""
    descriptor = descriptors.parse(types) or Descriptor(descriptors.DICT)
    loads = decoding.compile_fields(descriptor, converter, True)
    for name, field_descriptor in descriptor.fields:
        member = converter.get_member(name)
        if field_descriptor == encoding.SCALAR_DESCRIPTORS.get(member.cls) and not member.is_constrained:
            del loads[name]
    return loads
