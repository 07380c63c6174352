"""Serves the parts of the real BitBLAS that run on a CPU, over pickles on stdin and stdout.

Usage: bitblas_on_cpu.py PATH_OF_BITBLAS_BUILDER. A process of its own, for the reasons that the builder has one.
"""

import functools
import os
import pickle
import runpy
import sys

import numpy
import torch

answers = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
builder = runpy.run_path(sys.argv[1])
bitblas = builder["import_bitblas"]()
tvm = bitblas.tvm


@functools.cache
def operator(shape):
    """The back end's own configuration, with no CUDA built for it."""
    config = builder["matmul_config"](builder["ROWS"], *shape)
    return bitblas.Matmul(config, target="cuda -arch=sm_80", enable_tuning=False, from_database=True, backend="tir")


@functools.cache
def definition(shape):
    return tvm.build(operator(shape).prim_func, target="llvm")


@functools.cache
def field_sources(shape):
    """Where BitBLAS's interleave takes each field of a word from, found by showing it one field at a time."""
    bits, _, out_features, in_features = shape
    count = 32 // bits
    words = numpy.zeros((out_features, in_features // count), numpy.uint32)
    words[0, :count] = 1 << (bits * numpy.arange(count, dtype=numpy.uint32))
    moved = operator(shape).lop3_permutate.forward(torch.tensor(words.view(numpy.int8))).numpy().view(numpy.uint32)
    return [int(word).bit_length() // bits for word in moved[0, :count]]


def transform_weight(shape, codes):
    return operator(shape).transform_weight(torch.tensor(codes)).numpy()


def product(shape, inputs, codes, scales, zeros):
    """The definition reads codes in plain order, and leaves undoing the interleave to its CUDA schedule."""
    bits, words = shape[0], codes.view(numpy.uint32)
    plain = numpy.zeros_like(words)
    for field, place in enumerate(field_sources(shape)):
        plain |= ((words >> (bits * place)) & (2**bits - 1)) << (bits * field)
    result = tvm.nd.empty((len(inputs), shape[2]), "float32")
    definition(shape)(*map(tvm.nd.array, (inputs, plain.view(numpy.int8), scales, zeros)), result)
    return result.numpy()


while sys.stdin.buffer.peek(1):
    name, arguments = pickle.load(sys.stdin.buffer)
    pickle.dump({"transform_weight": transform_weight, "product": product}[name](*arguments), answers)
    answers.flush()
