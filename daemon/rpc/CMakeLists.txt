# Calls to other daemons, over whatever network the node is given.
rdmad_layer(
  SOURCES encryption.cc peer_caller.cc
  USES actor wire)
