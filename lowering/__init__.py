"""The target-independent passes. Other compilers need only the names exported here."""
