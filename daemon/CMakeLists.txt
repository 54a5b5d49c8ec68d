# Lowest first. A folder may use only folders on earlier rows. Below config/ and edge/ there is no
# gRPC and no socket, so that the actors also run in the simulation.
rdmad_layers(
  "base wire"
  "actor"
  "metrics rpc"
  "catalog gpu"
  "memory plan"
  "fabric parts"
  "archive engine"
  "pull push serve"
  "api config"
  "edge")

rdmad_program(rdmad SOURCES daemon.cc lifetime.cc main.cc DEPS rdmad_daemon_edge OpenSSL::Crypto)
