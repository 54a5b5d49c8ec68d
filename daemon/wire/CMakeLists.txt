# The messages that daemons exchange with each other, with etcd and with health checkers.
rdmad_proto(rdmad_wire ROOT "${PROJECT_SOURCE_DIR}" FILE daemon/wire/peer.proto)
rdmad_proto(rdmad_health ROOT "${PROJECT_SOURCE_DIR}" FILE daemon/wire/health.proto)
rdmad_proto(rdmad_etcd ROOT "${PROJECT_SOURCE_DIR}" FILE daemon/wire/etcd.proto)
rdmad_layer(DEPS rdmad_wire)
