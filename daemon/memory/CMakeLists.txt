# Segments, budgets and quotas.
rdmad_layer(
  SOURCES arena.cc gpu_allocation.cc memory.cc preparation.cc quotas.cc
  USES actor base gpu metrics
  DEPS rdmad_transports)
