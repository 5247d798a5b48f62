"""Native code for graphs of elementwise ops. LLVM is loaded with `kernel`, at first use."""
