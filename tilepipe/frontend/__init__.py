"""From a Python function to IR. Every op gets the place in the source that it came from."""
