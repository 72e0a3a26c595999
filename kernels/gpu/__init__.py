"""Triton kernels. Importing any submodule imports Triton.

A name that ends in `_ptr` is a pointer, and one that ends in `_ptrs` a tile of pointers. Strides and offsets count
elements. tiles.json holds each launch's `BLOCK_*` sizes, and transformer_ops.py describes the layout of the weights.
"""
