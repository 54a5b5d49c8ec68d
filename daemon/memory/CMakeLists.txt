# Segments, budgets and quotas.
rdmad_layer(
  SOURCES arena.cc buffer.cc early_registration.cc gpu_cache.cc memory.cc preparation.cc quotas.cc
  USES actor base gpu metrics
  DEPS rdmad_transports)
