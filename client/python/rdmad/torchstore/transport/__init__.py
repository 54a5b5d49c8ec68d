"""As in TorchStore."""
