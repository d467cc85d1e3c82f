"""The C and CUDA C templates, and the code that compiles, loads and calls them."""
