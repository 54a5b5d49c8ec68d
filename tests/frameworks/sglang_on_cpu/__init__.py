"""Real SGLang servers, on a machine with no GPU."""
