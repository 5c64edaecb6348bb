"""Fits the manifest's signature, defines and options to a function, and declares its parameters."""

import ast
import re
from dataclasses import dataclass
from typing import Any

from .codec import encode
from .errors import UnusableError

OPTIONS = ("num_warps", "num_stages", "maxnreg", "enable_fp_fusion")
PARAMETER = re.compile(r"(\*k?(\w+)|fp32|fp64|[iu](?:8|16|32|64))(:16)?")

# From aot/prototype/prototype.h.
DECLARED_POINTER, DECLARED_INTEGER, DECLARED_FLOAT = 1, 2, 3
DECLARED_CONST, DECLARED_16, DECLARED_HIDDEN = 1, 2, 4
# The tensors that each of Triton's types points to. Bytes take any.
POINTEES = {
    **{name: name for name in ("bf16", "i16", "i32", "i64", "u16", "u32", "u64")},
    **{"fp16": "f16", "fp32": "f32", "fp64": "f64", "i1": "bool", "u1": "bool", "i8": "", "u8": ""},
    **{"fp8e4nv": "f8e4m3", "fp8e5": "f8e5m2", "fp8e4b15": "u8"},
}


@dataclass
class Parameter:
    """One entry of `signature`."""

    type: str
    pointee: str | None  # as Triton spells it
    is_multiple_of_16: bool


def parse_parameter(text: str) -> Parameter:
    match = PARAMETER.fullmatch(text)
    if not match or (match[3] and text[0] == "f") or (match[2] and match[2] not in POINTEES):
        raise UnusableError(f"'{text}' is not a type like *bf16, *fp32:16, i32:16 or fp32")
    return Parameter(match[1], match[2], bool(match[3]))


def value_of(triton: Any, text: str) -> object:
    if text.startswith("tl."):
        value = triton.language
        for name in text.split(".")[1:]:
            if not hasattr(value, name):
                raise UnusableError(f"Triton has no {text}; write a type like tl.bfloat16")
            value = getattr(value, name)
        return value
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (SyntaxError, ValueError):
        return text


class Request:
    """What the manifest asks for, from the options of a unit."""

    def __init__(self, triton: Any, words: tuple[str, ...]) -> None:
        self.defines: dict[str, object] = {}
        given = {}
        for word in words:
            name, _, text = word.partition("=")
            if name.startswith("-D"):
                self.defines[name[2:]] = value_of(triton, text)
            else:
                given[name.lstrip("-").replace("-", "_")] = text
        self.function = given.pop("function")
        types = given.pop("signature").replace(",", " ").split()
        self.signature = list(map(parse_parameter, types))
        for name in given.keys() - set(OPTIONS):
            raise UnusableError(f"{name} is not an option; use --NAME=VALUE with one of {OPTIONS}")
        self.options = {name: value_of(triton, text) for name, text in given.items()}

    def names_in_signature(self, function: Any) -> list[str]:
        return [p.name for p in function.params if not (p.is_constexpr or p.name in self.defines)]


def specialise(triton: Any, function: Any, request: Request) -> Any:
    """The source that Triton compiles."""
    names, constants = [parameter.name for parameter in function.params], dict(request.defines)
    for name in constants.keys() - set(names):
        raise UnusableError(f"the define {name} is none of its parameters, which are {names}")
    for parameter in function.params:
        if parameter.is_constexpr and parameter.name not in constants:
            if not parameter.has_default:
                raise UnusableError(f"give its constexpr {parameter.name} under `defines`")
            constants[parameter.name] = parameter.default
    left = request.names_in_signature(function)
    if len(request.signature) != len(left):
        raise UnusableError(
            f"`signature` has {len(request.signature)} types for the parameters {left}"
        )
    types, hints = dict.fromkeys(names, "constexpr"), {}
    for name, parameter in zip(left, request.signature, strict=True):
        types[name] = parameter.type
        if parameter.is_multiple_of_16:
            hints[(names.index(name),)] = [["tt.divisibility", 16]]
    return triton.compiler.ASTSource(function, types, constants, hints)


def declaration(kind: int, flags: int, pointee: str = "", reach: int = 0, name: str = "") -> bytes:
    return encode(kind, pointee, reach, flags, 0, name, 0, 0, 0)


def declare(function: Any, request: Request, reaches: list[tuple[int, int]]) -> bytes:
    """The kernel's Prototype, as prototype_code reads it."""
    declarations = []
    names = request.names_in_signature(function)
    for name, parameter, (reach, usage) in zip(names, request.signature, reaches, strict=True):
        flags = DECLARED_16 if parameter.is_multiple_of_16 else 0
        if parameter.pointee:
            flags |= usage | (DECLARED_CONST if parameter.type.startswith("*k") else 0)
            pointee = POINTEES[parameter.pointee]
            declarations.append(declaration(DECLARED_POINTER, flags, pointee, reach, name))
        else:
            kind = DECLARED_FLOAT if parameter.type[0] == "f" else DECLARED_INTEGER
            declarations.append(declaration(kind, flags, name=name))
    # Triton adds a pointer to each of its two scratch areas.
    declarations += 2 * [declaration(DECLARED_POINTER, DECLARED_HIDDEN)]
    return encode(len(declarations)) + b"".join(declarations)
