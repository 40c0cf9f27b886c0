"""The PyTorch device "gingham", in pure Python.

    PyTorch's dispatcher  ->  dispatch.py  ->  queue.py  ->  programs.py  ->  the engine

Each op becomes a cached `Call` and a step in the queue, and returns tensors that have shapes but
no contents. When a value is needed, the steps are the key of a compiled program.
"""
