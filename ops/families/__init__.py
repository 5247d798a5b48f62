"""The built-in ops, by family. Each is defined in one place: its rules and its kernels."""
