"""What the adapters of inference engines share. It needs torch, and no engine.

An engine's loader maps a checkpoint's tensors to the model's parameters and buffers, called
*slots*. To learn that mapping, this package *rehearses* the loader: it runs it on *stand-ins*,
which are tensors with no data, and records a *lesson* of what it reads and writes. The lesson
becomes a *plan*, by which each rank fetches only its own slices. Plain copies then go straight into
the slots, and the other tensors go through the loader.
"""
