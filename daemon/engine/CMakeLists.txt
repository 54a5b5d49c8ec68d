# What both ends of a transfer use to move bytes.
rdmad_layer(
  SOURCES
    landing_pool.cc rail_setup.cc read_window.cc rebuild.cc slot_pool.cc striper.cc throttle.cc
  USES actor base fabric gpu plan wire)
