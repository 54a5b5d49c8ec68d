# Counters, timings and the status report.
rdmad_layer(
  SOURCES monitor.cc
  USES actor base wire
  DEPS rdmad_transports)
