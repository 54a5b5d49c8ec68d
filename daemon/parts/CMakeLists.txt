# The sealed parts that were pushed on this node, and leases on them.
rdmad_layer(
  SOURCES demand.cc gather.cc part.cc retired_parts.cc shard_bytes.cc versions.cc
  USES base catalog gpu memory plan wire)

# A simulation links its own version of this, so it needs an object file to itself.
set_source_files_properties(gather.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
