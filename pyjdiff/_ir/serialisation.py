"""Programs as JSON documents, in the format of `docs/internals/formats.md`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pyjdiff._base.source import Source, labelled, unlabelled
from pyjdiff._ir.host import HostFunction
from pyjdiff._ir.nests.code import Call, Code, Instruction
from pyjdiff._ir.program import IR, ArrayType, Statement, TupleType, Type
from pyjdiff._ir.special import Ufunc

FORMAT_VERSION = 1
_ARRAYS = ("inputs", "outputs", "locals")


def encode(program: IR) -> dict[str, Any]:
    types: dict[Type, int] = {}
    sources: dict[Source, int] = {}
    statements = [
        (
            op,
            args,
            params and list(map(encode_param, params)),
            types.setdefault(type_, len(types)),
            sources.setdefault(source, len(sources)),
        )
        for op, args, params, type_, source in program.statements
    ]
    output = program.output, types.setdefault(program.output_type, len(types))
    return {
        "version": FORMAT_VERSION,
        "types": [encode_type(type_) for type_ in types],
        "sources": list(map(labelled, sources)),
        "statements": statements,
        "output": output,
    }


def decode(document: dict[str, Any]) -> IR:
    if document.get("version") != FORMAT_VERSION:
        raise ValueError(f"the program has format {document.get('version')}, not {FORMAT_VERSION}")
    types = [decode_type(type_) for type_ in document["types"]]
    sources = [unlabelled(*source) for source in document["sources"]]
    statements = tuple(
        Statement(op, tuple(args), tuple(map(_decode_param, params)), types[type_], sources[source])
        for op, args, params, type_, source in document["statements"]
    )
    output, output_type = document["output"]
    return IR(statements, output, types[output_type])


def encode_type(type_: Type) -> Any:
    if isinstance(type_, TupleType):
        return [encode_type(element) for element in type_.elements]
    return {"dtype": type_.dtype.name, "shape": type_.shape, "device": type_.device}


def decode_type(encoded: Any) -> Type:
    if isinstance(encoded, list):
        return TupleType(tuple(map(decode_type, encoded)))
    return ArrayType(np.dtype(encoded["dtype"]), tuple(encoded["shape"]), encoded["device"])


def encode_param(param: Any) -> Any:
    if type(param) is tuple:
        return param
    if isinstance(param, IR):
        return encode(param)
    if isinstance(param, Code):
        return _encode_code(param)
    if isinstance(param, Call):
        return encode(param.program), param.arrays
    if isinstance(param, HostFunction):
        return param.number
    if isinstance(param, Ufunc):
        return {"ufunc": param.name}
    return param.name if isinstance(param, np.dtype) else param


def _decode_param(encoded: Any) -> Any:
    if isinstance(encoded, dict) and "ufunc" in encoded:
        return Ufunc(encoded["ufunc"])
    if isinstance(encoded, dict):
        return _decode_code(encoded) if "body" in encoded else decode(encoded)
    if isinstance(encoded, str):
        return np.dtype(encoded)
    return tuple(encoded) if isinstance(encoded, list) else encoded


def _encode_code(code: Code) -> dict[str, Any]:
    sources: dict[Source, int] = {}

    def encoded(block: Sequence[Instruction]) -> list[Any]:
        return [
            (
                *fields,
                encode_param(param),
                list(map(encoded, blocks)),
                sources.setdefault(source, len(sources)),
            )
            for *fields, param, blocks, source in block
        ]

    arrays = {name: list(map(encode_type, getattr(code, name))) for name in _ARRAYS}
    dtypes = [dtype.name for dtype in code.dtypes]
    return {
        **arrays,
        "dtypes": dtypes,
        "body": encoded(code.body),
        "sources": list(map(labelled, sources)),
    }


def _decode_code(document: dict[str, Any]) -> Code:
    sources = [unlabelled(*source) for source in document["sources"]]

    def decoded(block: list[Any]) -> tuple[Instruction, ...]:
        return tuple(
            Instruction(
                op,
                result,
                tuple(args),
                array,
                Call(decode(param[0]), tuple(param[1])) if op == "call" else param,
                tuple(map(decoded, blocks)),
                sources[source],
            )
            for op, result, args, array, param, blocks, source in block
        )

    arrays: Any = {name: tuple(map(decode_type, document[name])) for name in _ARRAYS}
    dtypes = tuple(map(np.dtype, document["dtypes"]))
    return Code(**arrays, dtypes=dtypes, body=decoded(document["body"]))
