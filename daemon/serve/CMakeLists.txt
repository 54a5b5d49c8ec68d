# The holder's side of a transfer.
rdmad_layer(
  SOURCES
    exposure.cc order.cc outbox.cc part_digests.cc piece_server.cc preparation.cc relay_tree.cc
    stream.cc supply.cc
  USES actor base catalog engine fabric gpu metrics parts plan wire)
