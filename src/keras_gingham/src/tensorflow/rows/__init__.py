"""TensorFlow's functions, written with Gingham's ops. Each module adds its rows to the table.

A row has no docstring, since its meaning is TensorFlow's. A test compares each with the original.
"""
