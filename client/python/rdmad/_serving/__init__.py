"""What the adapters of inference engines share. It needs torch, and no engine."""
