# The running interpreter's standard library and its built-in docs: nothing to download.
name: python
