# Words that every layer shares: models, sessions, limits and the log.
rdmad_layer(
  SOURCES log.cc
  DEPS rdmad_api rdmad_common spdlog::spdlog)
