"""Splits a call into stages, and works out what each will hold and where. It allocates nothing."""
