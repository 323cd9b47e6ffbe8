"""`_native.pyi` in plain Python, for systems where the native recorder is not built.

It records annotations and garbage collections. Operators come from the Kineto engine.
"""
