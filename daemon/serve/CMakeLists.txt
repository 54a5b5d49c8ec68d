# The holder's side of a transfer.
rdmad_layer(
  SOURCES
    entrances.cc exposure.cc gpu_preparation.cc order.cc outbox.cc part_digests.cc piece_server.cc preparation.cc relay_tree.cc
    slot_filler.cc stream.cc supply.cc
  USES actor base catalog engine fabric gpu memory metrics parts plan wire)
