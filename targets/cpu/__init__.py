"""The CPU back end: vectorised LLVM IR, compiled in this process by llvmlite."""
