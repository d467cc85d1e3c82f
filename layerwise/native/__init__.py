"""The C and CUDA C templates, and all that compiles, loads and calls them."""
