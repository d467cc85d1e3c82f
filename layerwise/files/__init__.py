"""Model and progress files."""
