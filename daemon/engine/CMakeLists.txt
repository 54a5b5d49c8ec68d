# What moves bytes, and what both ends of a transfer share.
rdmad_layer(
  SOURCES
    arrival.cc piece_table.cc rail_setup.cc read_engine.cc registrar.cc slot_pool.cc striper.cc throttle.cc
  USES actor base fabric gpu memory plan)

# The simulation links its own version of this, so it needs an object file to itself.
set_source_files_properties(arrival.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
